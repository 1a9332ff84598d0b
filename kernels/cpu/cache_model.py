"""Orders the configurations. Cache blocks follow from this CPU's cache sizes, and tiles from a count of operations."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product

from workbench.core import Config, Machine, Problem, Space, cdiv
from workbench.formats import parse

from .isa import Isa, supported
from .knobs import Knobs, checked, segment

HEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16)
WIDTHS = (1, 2, 3, 4)  # in vectors
L1_SHARE, L2_SHARE = 0.85, 0.25
LONGEST_BLOCK_K = 1024  # longer ones make prefetching uneven
TASKS_PER_THREAD = 8

# Only the order of estimates matters, so a typical core stands in. Costs are in vector operations.
CLOCKS_PER_US, BYTES_PER_US = 3000, 12000
LOAD, STORE, SPILLED = 0.5, 5.0, 1.5
LOOKING_UP = {512: 2, 256: 3.75, 128: 8}  # a vector of weights in a table, by vector bits
BUSY_SUMS = 8  # fewer wait on each other


def _block_k(problem: Problem, machine: Machine, cols: int, predecode: int) -> int:
    """A tile's columns of the weight, as words and decoded, stay in L1."""
    decoded_bytes = predecode * (1 if parse(problem.x).is_integer else 4)
    terms = int(L1_SHARE * machine.l1_bytes / (cols * (parse(problem.weight).bits / 8 + decoded_bytes)))
    return min(LONGEST_BLOCK_K, 1 << max(terms, 128).bit_length() - 1)


def _block_n(problem: Problem, machine: Machine, cols: int) -> int:
    """A prefetched task stays in L2, and each thread gets several. Wide tasks read many rows of x less often."""
    fitting = int(L2_SHARE * machine.l2_bytes * 8 / (problem.k * parse(problem.weight).bits))
    shared_out = problem.n // (TASKS_PER_THREAD * machine.sms)
    wanted = min(fitting, 32 if problem.m <= 8 else 64) if problem.m <= 64 else 128
    return max(1, min(wanted, shared_out) // cols) * cols


def _block_m(problem: Problem, machine: Machine, block_n: int, block_k: int) -> int:
    """A task's sums, and the block of x that its tiles share, stay in L2."""
    row_bytes = 4 * block_n + block_k * (1 if parse(problem.x).is_integer else 4)
    return min(256, 1 << max(int(2 * L2_SHARE * machine.l2_bytes / row_bytes), 16).bit_length() - 1)


def _with_blocks(problem: Problem, machine: Machine, isa: Isa, rows: int, vectors: int, predecode: int) -> Knobs:
    cols = vectors * isa.lanes
    block_k, block_n = _block_k(problem, machine, cols, predecode), _block_n(problem, machine, cols)
    block_m = _block_m(problem, machine, block_n, block_k)
    return Knobs(rows, cols, predecode, 1, block_m, block_n, block_k, 2, 0, isa.vector_bits)


def _heights(rows: int, tile_m: int) -> Iterator[tuple[int, int]]:
    """Each height of tile that covers these rows, with its count."""
    yield tile_m, rows // tile_m
    yield from ((1 << bit, 1) for bit in range(tile_m.bit_length()) if rows % tile_m >> bit & 1)


def _operations(problem: Problem, isa: Isa, knobs: Knobs, rows: int) -> float:
    """For one vector of weights (of quads, with int8 x) and a block of rows."""
    integer, bits, vectors = parse(problem.x).is_integer, parse(problem.weight).bits, knobs.tile_n // isa.lanes
    terms = 4 if integer else 1
    decoding = 1.5 if integer else LOOKING_UP[isa.vector_bits] if parse(problem.weight).by_table else 2.75
    multiplying = 1 if not integer or isa.has_byte_dot else 2 * (1 + (bits == 8))
    finishing = (4 if integer else 2 * (not knobs.predecode)) * terms / segment(problem)
    total = bits * terms * 0.16 + knobs.predecode * (decoding + STORE)
    spare = vectors + 1 + 2 * (multiplying > 1) + (0 if knobs.predecode else 1 + vectors * (not integer))
    for height, count in _heights(rows, knobs.tile_m):
        sums = height * vectors
        cost = height * (multiplying + finishing + LOAD / vectors) + (LOAD if knobs.predecode else decoding)
        if knobs.predecode:
            cost = max(cost, BUSY_SUMS / vectors)
        total += count * cost * (SPILLED if sums + spare > isa.registers else 1)
    return total / terms


def _estimate(problem: Problem, machine: Machine, isa: Isa, knobs: Knobs) -> float:
    block_m, block_n = (
        cdiv(knobs.block_m, knobs.tile_m) * knobs.tile_m,
        cdiv(knobs.block_n, knobs.tile_n) * knobs.tile_n,
    )
    whole_blocks, last_rows = divmod(problem.m, block_m)
    operations = whole_blocks * _operations(problem, isa, knobs, block_m)
    operations += _operations(problem, isa, knobs, last_rows) if last_rows else 0
    threads = min(machine.sms, knobs.threads or machine.sms)
    columns = cdiv(cdiv(problem.n, block_n), threads) * block_n  # of the busiest thread
    weights = problem.batch * (1 + problem.gated) * columns * problem.k
    computing = weights / isa.lanes * operations / isa.ops_per_clock / CLOCKS_PER_US
    # Wider tiles transpose more rows at once, which a cache's few ways hold less well.
    reading = weights * parse(problem.weight).bits / 8 / BYTES_PER_US * (1 + max(knobs.tile_n - 16, 0) / 48)
    return max(computing, reading) + min(computing, reading) * (0.3 if knobs.prefetch else 1)


def estimate(problem: Problem, machine: Machine, config: Config) -> float:
    return _estimate(problem, machine, *checked(config, machine))


def _tiles(problem: Problem, machine: Machine, isa: Isa) -> list[Knobs]:
    """The likeliest first."""
    tiles = product((rows for rows in HEIGHTS if rows <= problem.m), WIDTHS, range(1 + (problem.m > 2)))
    found = [_with_blocks(problem, machine, isa, *tile) for tile in tiles if tile[0] * tile[1] <= isa.registers - 4]
    return sorted(found, key=lambda knobs: _estimate(problem, machine, isa, knobs))


def _variations(problem: Problem, machine: Machine, best: Knobs) -> Iterator[Knobs]:
    for block_k in (max(128, best.block_k // 2), 2 * best.block_k):
        yield best._replace(block_k=block_k)
    for block_n in (max(1, best.block_n // best.tile_n // 2) * best.tile_n, 2 * best.block_n):
        yield best._replace(block_n=block_n)
    yield from (best._replace(unroll=2), best._replace(prefetch=1), best._replace(prefetch=0))
    if problem.m > best.block_m // 2:
        yield best._replace(block_m=best.block_m // 2)
    if machine.sms > 1:
        yield best._replace(threads=machine.sms // 2)


@lru_cache(maxsize=1024)
def space(problem: Problem, machine: Machine) -> Space:
    """The best tiles, variations on the first, each narrower instruction set's best, and one of every other shape."""
    tiles, *narrower = (_tiles(problem, machine, isa) for isa in supported(machine).values())
    shapes: dict[tuple[int, int], Knobs] = {}
    for knobs in tiles:
        shapes.setdefault((knobs.tile_m, knobs.tile_n), knobs)
    ordered = *tiles[:8], *_variations(problem, machine, tiles[0]), *(each[0] for each in narrower), *shapes.values()
    return Space.of(knobs._asdict() for knobs in ordered)
