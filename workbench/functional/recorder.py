"""wb.record_shapes: the matrix products that running PyTorch code makes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core import cdiv
from ..formats import STORAGE_NAMES, parse
from ..tuning.shapes import Workload
from . import frozen, layout, library  # noqa: F401 (they register our ops)
from .checks import FIELDS, layer_shape, product_shape
from .eager import Options, problem_of
from .layout import Named

aten, ours = torch.ops.aten, torch.ops.workbench

PRODUCTS = (aten.mm, aten.bmm, aten.mv)
WITH_ADDEND = (aten.addmm, aten.baddbmm, aten.addmv, aten._addmm_activation)
# Under inference_mode these arrive whole, and hold products.
COMPOSITES = (aten.linear, aten.matmul, aten.einsum, aten.tensordot, aten.inner, aten.linalg_matmul)
GROUPED = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
MOST_NOTES = 8  # layouts of one problem


def _scaled_format(codes: torch.Tensor, scales: torch.Tensor) -> str:
    """Of an operand of `_scaled_mm`, with K last, by the count of its scales."""
    rows, groups = len(codes), -(-codes.shape[1] // 128)
    blocks = {rows * groups: "g128", rows: "row", 1: "tensor"}
    return parse(f"{STORAGE_NAMES[codes.dtype]}/{blocks.get(scales.numel(), '128x128')}").name


def _operands(op: Any, args: tuple[Any, ...]) -> tuple[dict[str, Any], Options] | None:
    plain = Options(False, None, torch.backends.cuda.matmul.fp32_precision == "tf32" and args[0].is_cuda, None, None)
    if op in PRODUCTS:
        return {"x": args[0], "weight": args[1]}, plain
    if op in WITH_ADDEND:
        is_bias = args[0].dim() == 1 and args[2].dim() > 1
        return {"x": args[1], "weight": args[2], "bias" if is_bias else "residual": args[0]}, plain
    if op is aten._int_mm:
        return {"x": args[0], "weight": args[1]}, plain._replace(formats=("int8", "int8"))
    if op is aten._scaled_mm and {args[0].dtype, args[1].dtype} <= STORAGE_NAMES.keys():
        formats = _scaled_format(args[0], args[2]), _scaled_format(args[1].T, args[3])
        return {"x": args[0], "weight": args[1]}, plain._replace(formats=formats)
    if op is ours.product:
        return dict(zip(FIELDS[:4], args, strict=False)), Options(False, args[6], args[8], None, None)
    return None


def _our_layers(op: Any, args: tuple[Any, ...]) -> tuple[dict[str, Any], Options] | None:
    if op is ours.frozen_product:
        return {"x": args[0], "weight": args[1]}, Options(True, None, False, None, None, ("", args[5]))
    if op is ours.fused_product:
        x_format, _, weight_format = args[1].partition(" ")
        formats = (x_format, weight_format) if args[1] else None
        return dict(zip(FIELDS, args[0], strict=False)), Options(True, args[2], False, None, None, formats, args[4])
    return None


class _Recorder(TorchDispatchMode):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload = workload

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func.overloadpacket, kwargs or {}
        if op in COMPOSITES:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        starts_with_tensor = args and isinstance(args[0], torch.Tensor)
        if str(op) in GROUPED:
            self._note_groups(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"), result.dtype)
        elif found := _our_layers(op, args) or (starts_with_tensor and _operands(op, args)):
            self._note({name: each for name, each in found[0].items() if each is not None}, found[1], result.dtype)
        return result

    def _note_groups(
        self, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        """Experts: a product for each group that has rows, of their mean size. `ends` cuts the 2-D operands."""
        calls = 1
        if ends is not None:
            total = (x if x.dim() == 2 else weight).shape[0 if weight.dim() == 3 else 1]
            calls = min(len(ends), total)
            if not ends.is_meta and len(ends):
                total, calls = int(ends[-1]), int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())
            size = cdiv(total, max(calls, 1))
            if weight.dim() == 3:
                x, weight = x[:size], weight[0]
            else:  # as in the weights' gradient
                x, weight = (x[:, :size], weight[:size]) if x.dim() == 2 else (x[0], weight[:, :size])
        self._note({"x": x, "weight": weight}, Options(False, None, False, None, None), dtype, calls)

    def _note(self, given: Named, options: Options, dtype: torch.dtype, calls: int = 1) -> None:
        x, weight = given["x"], given["weight"]
        if x.dtype not in STORAGE_NAMES or not (x.numel() and weight.numel()) or x.layout is not torch.strided:
            return
        shape = layer_shape(x, weight) if options.transposed else product_shape(x.shape, weight.shape)
        out = torch.empty(shape, dtype=dtype if dtype in STORAGE_NAMES else torch.bfloat16, device="meta")
        shapes = {
            name: each.new_empty_strided(each.shape, each.stride(), device="meta") for name, each in given.items()
        }
        folded = layout.fold(layout.as_matrices(shapes | {"out": out}, options.transposed))
        problem = problem_of(folded, options, "" if x.is_meta else x.device.type)
        strides = f"x {folded['x'].stride()}, weight {folded['weight'].stride()}"
        self._workload.add(problem, calls, [strides] * (len(self._workload.notes.get(problem, ())) < MOST_NOTES))


@contextmanager
def record_shapes() -> Iterator[Workload]:
    """Gives a list that fills with the products that this thread runs meanwhile, ours and torch's, backward ones too.

    Its `calls` count each, and its `notes` give the strides of x [M, K] and the weight [N, K]. Meta tensors will do.
    """
    workload = Workload()
    with _Recorder(workload):
        yield workload
