"""wb.record_shapes: the matrix products that running PyTorch code makes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..backends.torch_private import TorchDispatchMode, addmm_activation, grouped_mm, int_mm, scaled_mm
from ..core import Epilogue, Operand, Problem, cdiv
from ..formats import STORAGE_NAMES, parse
from ..functional import layout
from ..functional.checks import FLOATS, layer_shape, product_shape
from ..functional.experts import moe_problem
from ..functional.grouped import grouped_problem
from ..functional.library import product_of
from ..functional.product import Product
from ..functional.quantized_library import fused_product_of, weight_only_product_of
from ..ops.grouped_linear import ends_of, with_skew
from ..ops.moe import Routing
from .workload import Workload

aten, ours = torch.ops.aten, torch.ops.workbench

OURS: dict[Any, Callable[..., Product]] = {
    ours.product: product_of,
    ours.fused_product: fused_product_of,
    ours.weight_only_product: weight_only_product_of,
}
PRODUCTS = (aten.mm, aten.bmm, aten.mv)
WITH_ADDEND = (aten.addmm, aten.baddbmm, aten.addmv, addmm_activation)
# Under inference_mode these arrive whole, and hold products.
COMPOSITES = (aten.linear, aten.matmul, aten.einsum, aten.tensordot, aten.inner, aten.linalg_matmul)
GROUPED = (str(grouped_mm), "transformers.grouped_mm_fallback")
MOST_NOTES = 8  # layouts of one problem


def _scaled_format(codes: torch.Tensor, scales: torch.Tensor) -> str:
    """Of an operand of `_scaled_mm`, with K last, by the count of its scales."""
    rows, groups = len(codes), -(-codes.shape[1] // 128)
    blocks = {rows * groups: "g128", rows: "row", 1: "tensor"}
    return parse(f"{STORAGE_NAMES[codes.dtype]}/{blocks.get(scales.numel(), '128x128')}").name


def _matmul(a: Any, b: Any, a_format: str = "", b_format: str = "", **addends: Any) -> Product:
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and a.is_cuda
    operands = Operand(a, format=a_format), Operand(b, format=b_format)
    return Product(*operands, Epilogue(**addends), tf32=tf32, is_matmul=True)


def _product(op: Any, args: tuple[Any, ...]) -> Product | None:
    if op in OURS:
        return OURS[op](*args)
    if op in PRODUCTS:
        return _matmul(*args[:2])
    if op in WITH_ADDEND:
        is_bias = args[0].dim() == 1 and args[2].dim() > 1
        return _matmul(*args[1:3], **{"bias" if is_bias else "residual": args[0]})
    if op is int_mm:
        return _matmul(args[0], args[1], "int8", "int8")
    if op is scaled_mm and {args[0].dtype, args[1].dtype} <= STORAGE_NAMES.keys():
        return _matmul(args[0], args[1], _scaled_format(args[0], args[2]), _scaled_format(args[1].T, args[3]))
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
        if str(op) in GROUPED:
            self._note_groups(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"), result.dtype)
        elif op is ours.moe:
            ids, problem = args[0][1], moe_problem(*args)
            self._note_routed(problem, Routing.of(ids, problem.batch).counts)
        elif op is ours.grouped_linear:
            if result.numel() and len(args[4]):
                self._note_routed(
                    grouped_problem(*args), ends_of(args[4], len(result)).diff(prepend=args[4].new_zeros(1))
                )
        elif product := _product(op, args):
            self._note(product, result.dtype)
        return result

    def _note_routed(self, problem: Problem, counts: torch.Tensor) -> None:
        self._workload.add(problem if counts.is_meta else with_skew(problem, counts))

    def _note_groups(
        self, x: torch.Tensor, weight: torch.Tensor, ends: torch.Tensor | None, dtype: torch.dtype
    ) -> None:
        """`ends` cuts the 2-D operands. Unless that is x's rows: a product for each group, of their mean size."""
        if ends is not None and weight.dim() == 3:
            if x.numel() and weight.numel() and {x.dtype, dtype} <= {*FLOATS}:
                problem = grouped_problem([x], "", [weight.mT], "", None, None, None, dtype)
                self._note_routed(problem, ends.diff(prepend=ends.new_zeros(1)))
            return
        calls = 1
        if ends is not None:
            total = (x if x.dim() == 2 else weight).shape[1]
            calls = min(len(ends), total)
            if not ends.is_meta and len(ends):
                total, calls = int(ends[-1]), int(ends.diff(prepend=ends.new_zeros(1)).count_nonzero())
            size = cdiv(total, max(calls, 1))
            x, weight = (x[:, :size], weight[:size]) if x.dim() == 2 else (x[0], weight[:, :size])
        self._note(_matmul(x, weight)._replace(tf32=False), dtype, calls)

    def _note(self, product: Product, dtype: torch.dtype, calls: int = 1) -> None:
        x, weight, given = product.x.values, product.weight.values, product.tensors()
        if x.dtype not in STORAGE_NAMES or not (x.numel() and weight.numel()) or x.layout is not torch.strided:
            return
        shape = product_shape(x.shape, weight.shape) if product.is_matmul else layer_shape(x, weight)
        out = torch.empty(shape, dtype=dtype if dtype in STORAGE_NAMES else torch.bfloat16, device="meta")
        shapes = {
            name: each.new_empty_strided(each.shape, each.stride(), device="meta") for name, each in given.items()
        }
        folded = layout.fold(layout.as_matrices(shapes | {"out": out}, product.is_matmul))
        problem = product.problem(folded, "" if x.is_meta else x.device.type)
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
