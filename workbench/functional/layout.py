"""Views any call's tensors as the few axes that kernels take, without copying."""

import torch

from ..core import Machine, Problem, Scalar
from ..formats import STORAGE_NAMES
from ..ops.linear import LinearArgs

Axis = tuple[int, tuple[int, ...]]  # its size, and its stride in x, the weight, the output and the residual
WEIGHT = 1


def as_matrices(
    a: torch.Tensor, b: torch.Tensor, out: torch.Tensor, residual: torch.Tensor | None
) -> list[torch.Tensor]:
    """x, weight, out and any residual of `a @ b`, all with the output's batch axes."""
    results = [out] if residual is None else [out, residual.expand(out.shape)]
    if b.dim() == 1:
        b, results = b[:, None], [tensor[..., None] for tensor in results]
    if a.dim() == 1:
        a, results = a[None], [tensor.unsqueeze(-2) for tensor in results]
    batch = results[0].shape[:-2]
    return [a.expand(*batch, -1, -1), b.mT.expand(*batch, -1, -1), *results]


def fold(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Merges batch axes with each other, and with the rows, wherever every tensor's strides allow it."""
    x, weight = tensors[:2]
    # To the weight, the rows of x are just one more axis along which it is broadcast.
    along_rows = [tensor.stride()[:-1] for tensor in tensors]
    along_rows[WEIGHT] = (*weight.stride()[:-2], 0)
    axes: list[Axis] = []
    for size, strides in zip(x.shape[:-1], zip(*along_rows, strict=True), strict=True):
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    shared = [place for place, (_, strides) in enumerate(axes) if strides[WEIGHT] == 0]
    rows = axes.pop(shared[-1]) if shared else (1, tuple(tensor.shape[-1] for tensor in tensors))
    folded = []
    for place, tensor in enumerate(tensors):
        count, step = (weight.shape[-2], weight.stride(-2)) if place == WEIGHT else (rows[0], rows[1][place])
        shape = (*(size for size, _ in axes), count, tensor.shape[-1])
        folded.append(tensor.as_strided(shape, (*(strides[place] for _, strides in axes), step, tensor.stride(-1))))
    return folded


def _k_major(operand: torch.Tensor) -> bool:
    return 1 in operand.shape[-2:] or operand.stride(-1) <= operand.stride(-2)


def describe(
    folded: list[torch.Tensor], bias: torch.Tensor | None, activation: str | None, tf32: bool, machine: Machine
) -> tuple[Problem, LinearArgs]:
    x, weight, out = folded[:3]
    residual = folded[3] if len(folded) > 3 else None
    problem = Problem(
        m=out.shape[-2],
        n=out.shape[-1],
        k=x.shape[-1],
        x="tf32" if tf32 and x.dtype == torch.float32 else STORAGE_NAMES[x.dtype],
        batch=out.shape[:-2].numel(),
        device="cuda" if machine.arch else "cpu",
        out=STORAGE_NAMES[out.dtype],
        layout="tn"[_k_major(x)] + "nt"[_k_major(weight)],
        bias=bias is not None,
        residual=residual is not None,
        activation=activation,
    )
    return problem, LinearArgs(x, weight, out, bias, residual, Scalar.at(0), Scalar.at(1), activation, machine)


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
