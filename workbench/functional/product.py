"""A Product: one call of any of the products, as a value; and how it runs on real tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends.plan import stand_in
from ..core import Epilogue, Operand, Problem, Scalar, scratch
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES, parse
from ..formats.reference import Quantized
from ..ops.linear import LinearArgs
from . import dispatch, layout
from .checks import Shape, check_parts
from .dispatch import Description, Forced
from .layout import Named


class Product(NamedTuple):
    x: Operand
    weight: Operand  # [N, K]; if `is_matmul`, [K, N]
    epilogue: Epilogue
    up: Operand | None = None  # the weight is then the gate
    out: torch.Tensor | None = None
    out_dtype: Any = None
    accumulate: str = "accurate"
    tf32: bool = False
    is_matmul: bool = False

    def tensors(self) -> Named:
        """Those that it has, by their names in LinearArgs."""
        x, weight, epilogue, up = self.x, self.weight, self.epilogue, self.up
        named = {"x": x.values, "weight": weight.values}
        optional = [("bias", epilogue.bias), ("residual", epilogue.residual), ("out", self.out)]
        if weight.format:
            optional += ("x_scales", x.scales), ("order", weight.order)
            optional += (
                ("weight_scales", weight.scales),
                ("weight_zeros", weight.zeros),
                ("weight_factors", weight.factors),
            )
        if up is not None:
            named["up"] = up.values
            optional += ("up_scales", up.scales), ("up_zeros", up.zeros), ("up_factors", up.factors)
            optional += ("up_bias", epilogue.up_bias), ("out_scale", epilogue.out_scale)
        for name, tensor in optional:
            if tensor is not None:
                named[name] = tensor
        return named

    def settings(self) -> tuple[Any, ...]:
        """All else that its checks and its plan depend on."""
        x, weight = self.x, self.weight
        formats = x.format, x.stands_for, weight.format, weight.length, self.up and self.up.length
        return formats, self.epilogue.activation, self.out_dtype, self.accumulate, self.tf32, self.is_matmul

    def problem(self, folded: Named, device: str) -> Problem:
        x, weight, out = folded["x"], folded["weight"], folded["out"]
        dense = "tf32" if self.tf32 and x.dtype == torch.float32 else STORAGE_NAMES[x.dtype]
        return Problem(
            out.shape[-2],
            out.shape[-1],
            x.shape[-1],
            self.x.format or dense,
            self.weight.format,
            op="gated_linear" if "up" in folded else "linear",
            batch=out.shape[:-2].numel(),
            device=device,
            out=STORAGE_NAMES[out.dtype],
            layout="tn"[layout.is_k_major(x)] + "nt"[layout.is_k_major(weight)],
            bias="bias" in folded,
            residual="residual" in folded,
            activation=self.epilogue.activation,
            accumulate=self.accumulate,
        )


Check = Callable[[Product], tuple[Shape, torch.dtype]]  # gives the output's shape and dtype


def _check_codes(product: Product) -> None:
    k = product.x.values.shape[-1]
    for name, operand in (("x", product.x), ("weight", product.weight), ("up", product.up)):
        if operand and operand.format:
            form, parts = parse(operand.format), Quantized(*operand[:3], operand.factors)  # type: ignore[arg-type]
            if name == "x" and parts.scales.shape[-2:-1] == (1,):  # one block may span its rows
                form = form._replace(block_rows=0)
            check_parts(name, form, (*parts.codes.shape[:-1], k), parts, operand.order)


def describe(product: Product, tensors: Named, check: Check | None) -> Description:
    """Only a piece of a larger product has no `check`."""
    if check:
        shape, dtype = check(product)
        _check_codes(product)
    given = {name: stand_in(tensor) for name, tensor in tensors.items()}
    if "out" not in given:
        given["out"] = scratch(shape, dtype)
    layout.check_distinct_elements(given["out"])
    if given["out"].numel() == 0 or given["x"].shape[-1] == 0:
        return Description(given)
    folded = layout.fold(layout.as_matrices(given, product.is_matmul))
    if folded["x"].dim() > layout.MAX_BATCH_AXES + 2:
        return Description(given)
    device = tensors["x"].device
    fields: dict[str, Any] = {"bias": None, "residual": None, "alpha": Scalar.at(0), "beta": Scalar.at(1), **folded}
    args = LinearArgs(**fields, activation=product.epilogue.activation, machine=machine_of(str(device)))
    return Description(given, product.problem(folded, device.type), args, has_scalars=product.is_matmul)


def _clobbers_input(tensors: Named, spans: dict[str, int]) -> bool:
    out = tensors["out"]
    start = out.data_ptr()
    for name, each in tensors.items():
        pointer = each.data_ptr()
        if name != "out" and pointer < start + spans["out"] and start < pointer + spans[name]:
            # Adding in place is safe: each element of the residual is read just before it is written.
            coincides = (pointer, each.shape, each.stride(), each.dtype) == (start, out.shape, out.stride(), out.dtype)
            if name != "residual" or not coincides:
                return True
    return False


def _run_in_pieces(product: Product, tensors: Named, force: Forced) -> None:
    """What no one launch covers: an empty K, or more batch axes than kernels have."""
    views = layout.as_matrices(tensors, product.is_matmul)
    operands = [name for name in (*layout.X_SIDE, *layout.WEIGHT_SIDE) if name in views]
    if views["x"].shape[-1] == 0:
        # A sum of no terms equals a sum of one zero term.
        pieces = [views | {name: views[name].new_zeros(()).expand(*views[name].shape[:-1], 1) for name in operands}]
    else:
        views = layout.fold(views)
        axis = min(range(views["x"].dim() - 2), key=views["x"].size)
        batched = [name for name in (*operands, *layout.RESULTS) if name in views]
        pieces = [views | {name: views[name].select(axis, i) for name in batched} for i in range(views["x"].size(axis))]
    for piece in pieces:
        if product.is_matmul:
            piece["weight"] = piece["weight"].mT
        multiply(product, piece, None, force)


def multiply(product: Product, tensors: Named, check: Check | None, force: Forced) -> torch.Tensor:
    """`tensors` are the product's, or a piece of them."""
    call = dispatch.prepare((check, product.settings()), tensors, lambda: describe(product, tensors, check), force)
    out = tensors.get("out")
    if out is not None and _clobbers_input(tensors, call.spans):
        return out.copy_(multiply(product, tensors | {"out": torch.empty_like(out)}, check, force))
    allocated = call.run(tensors, (product.epilogue.alpha, product.epilogue.beta))
    out = allocated[0] if out is None else out
    if call.plan is None and out.numel():
        _run_in_pieces(product, tensors | {"out": out}, force)
    return out
