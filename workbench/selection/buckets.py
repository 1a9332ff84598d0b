"""A server sees a new size at every step, and cannot wait for a search and a compiler each time.

As in torch.compile, a layer's first sizes are specialized. Later ones share the binaries of a few buckets.
"""

from bisect import bisect_left
from collections import defaultdict
from functools import lru_cache

from ..core import Problem

SPECIALIZED = 4  # sizes of one layer
BELOW = 3  # buckets under a size that are considered: several small tiles can fit it better than one large

_specialized: defaultdict[tuple[object, ...], set[int]] = defaultdict(set)
_counting: set[tuple[object, ...]] = set()  # layers whose size has gone up by one, and so is likely to again


def forget_sizes() -> None:
    _specialized.clear()
    _counting.clear()


@lru_cache(maxsize=4096)
def _sizes_beside(size: int, buckets: tuple[int, ...]) -> tuple[int, ...]:
    while buckets[-1] < size:
        buckets += (2 * buckets[-1],)
    place = bisect_left(buckets, size)
    return () if buckets[place] == size else buckets[max(0, place - BELOW) : place + 1][::-1]


def buckets_for_call(problem: Problem) -> tuple[Problem, ...]:
    """Those beside it, the largest first; none if it is specialized. The answer for a size never changes."""
    if not (name := problem.signature.varying):
        return ()
    size, (op, sizes, traits, options) = problem.size(name), problem.key
    layer = op, tuple(pair for pair in sizes if pair[0] != name), traits, options, problem.on_gpu
    beside, specialized = _sizes_beside(size, problem.signature.buckets), _specialized[layer]
    if not beside or size in specialized:
        return ()
    if size - 1 in specialized:
        _counting.add(layer)
    if len(specialized) < SPECIALIZED and layer not in _counting:
        specialized.add(size)
        return ()
    return _buckets(problem.resized(name, beside[0]), beside)


@lru_cache(maxsize=4096)
def _buckets(above: Problem, sizes: tuple[int, ...]) -> tuple[Problem, ...]:
    return tuple(above.resized(above.signature.varying, size) for size in sizes)
