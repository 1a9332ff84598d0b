"""Views any call's tensors as the few axes that kernels take, without copying."""

from collections.abc import Sequence

import torch

MAX_BATCH_AXES = 2
X_SIDE = ("x", "x_scales")
FACTORS = ("weight_factors", "up_factors")
WEIGHT_SIDE = ("weight", "weight_scales", "weight_zeros", "up", "up_scales", "up_zeros", *FACTORS)
RESULTS = ("out", "residual")

Axis = tuple[int, tuple[int, ...]]  # its size, and its stride in each tensor
Named = dict[str, torch.Tensor]  # by their names in an op's arguments


def merged_axes(sizes: Sequence[int], strides_of_each: Sequence[Sequence[int]]) -> list[Axis]:
    """Drops axes of one entry, and joins neighbours wherever every tensor's strides allow it."""
    axes: list[Axis] = []
    for size, strides in zip(sizes, zip(*strides_of_each, strict=True), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    return axes


def as_matrices(named: Named, is_matmul: bool) -> Named:
    """All but the vectors get the output's batch axes, and the weight becomes [N, K]."""
    views = dict(named)
    results = {name: views[name].expand(views["out"].shape) for name in RESULTS if name in views}
    if views["weight"].dim() == 1:
        views["weight"], results = views["weight"][None], {name: view[..., None] for name, view in results.items()}
    elif is_matmul:
        views["weight"] = views["weight"].mT
    if views["x"].dim() == 1:
        results = {name: view.unsqueeze(-2) for name, view in results.items()}
    views |= {name: views[name].expand(*views["weight"].shape[:-1], 1) for name in FACTORS if name in views}
    *batch, rows, _ = results["out"].shape
    views |= {name: views[name].expand(*batch, rows, views[name].shape[-1]) for name in X_SIDE if name in views}
    return views | results | {name: views[name].expand(*batch, -1, -1) for name in WEIGHT_SIDE if name in views}


def fold(named: Named) -> Named:
    """Merges batch axes with each other, and with the rows."""
    names = [name for name in (*WEIGHT_SIDE, *X_SIDE, *RESULTS) if name in named]
    weights = sum(name in WEIGHT_SIDE for name in names)
    # To the weight, the rows of x are just one more axis along which it is broadcast.
    strides_of_each = [(*named[n].stride()[:-2], 0 if n in WEIGHT_SIDE else named[n].stride(-2)) for n in names]
    axes = merged_axes(named["x"].shape[:-1], strides_of_each)
    shared = [place for place, (_, strides) in enumerate(axes) if not any(strides[:weights])]
    rows = axes.pop(shared[-1]) if shared else (1, tuple(named[name].shape[-1] for name in names))
    folded = dict(named)
    for place, name in enumerate(names):
        tensor = named[name]
        count, step = (tensor.shape[-2], tensor.stride(-2)) if name in WEIGHT_SIDE else (rows[0], rows[1][place])
        shape = (*(size for size, _ in axes), count, tensor.shape[-1])
        folded[name] = tensor.as_strided(shape, (*(strides[place] for _, strides in axes), step, tensor.stride(-1)))
    return folded


def is_k_major(operand: torch.Tensor) -> bool:
    return 1 in operand.shape[-2:] or operand.stride(-1) <= operand.stride(-2)


def span_bytes(tensor: torch.Tensor) -> int:
    """From its first byte to its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def check_distinct_elements(out: torch.Tensor) -> None:
    reach = 1
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride < reach and out.numel():
            raise ValueError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its elements may share memory; "
                "give a tensor that is not expanded"
            )
        reach += (size - 1) * stride
