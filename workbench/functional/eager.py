"""Runs a product on real tensors.

All that depends only on layout (checks, views, the choice of kernel, packed parameters) is done once, and
kept as a Call. A repeated call reads its tensors' metadata, finds that Call, and launches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..backends.plan import ALIGNMENT, Plan, stand_in
from ..core import Candidate, Config, Problem, Scalar
from ..core.machine import machine_of
from ..formats import STORAGE_NAMES, parse
from ..formats.reference import Quantized
from ..measure.catalog import find
from ..ops.linear import LinearArgs, inputs
from ..tuning import choice
from . import calls, layout
from .checks import FIELDS, Shape, Tensors, check_parts
from .dispatch import layouts_of
from .layout import Named

OUT = FIELDS.index("out")


class Options(NamedTuple):
    transposed: bool  # the weight is [N, K], not matmul's b
    activation: str | None
    tf32: bool
    kernel: Any
    config: Any
    formats: tuple[str, str] | None = None  # of x and the weight, if that is quantized; x's is empty if x is not
    accumulate: str = "accurate"
    is_piece: bool = False  # of a call whose operands have been checked


def _named(tensors: Tensors) -> Named:
    return {name: tensor for name, tensor in zip(FIELDS, tensors, strict=False) if tensor is not None}


def problem_of(folded: Named, options: Options, device: str) -> Problem:
    x, weight, out = folded["x"], folded["weight"], folded["out"]
    dense = "tf32" if options.tf32 and x.dtype == torch.float32 else STORAGE_NAMES[x.dtype]
    x_format, weight_format = options.formats or ("", "")
    return Problem(
        out.shape[-2],
        out.shape[-1],
        x.shape[-1],
        x_format or dense,
        weight_format,
        op="gated_linear" if "up" in folded else "linear",
        batch=out.shape[:-2].numel(),
        device=device,
        out=STORAGE_NAMES[out.dtype],
        layout="tn"[layout.is_k_major(x)] + "nt"[layout.is_k_major(weight)],
        bias="bias" in folded,
        residual="residual" in folded,
        activation=options.activation,
        accumulate=options.accumulate,
    )


def _check_quantized(named: Named, formats: tuple[str, str]) -> None:
    k = named["x"].shape[-1]
    for name, format in (("x", formats[0]), ("weight", formats[1]), ("up", formats[1])):
        if format and (codes := named.get(name)) is not None:
            form, scales = parse(format), named.get(f"{name}_scales")
            if name == "x" and scales is not None and scales.shape[-2:-1] == (1,):  # one block may span its rows
                form = form._replace(block_rows=0)
            parts = Quantized(codes, scales, named.get(f"{name}_zeros"))  # type: ignore[arg-type]
            check_parts(name, form, (*codes.shape[:-1], k), parts, None if name == "x" else named.get("order"))


class Call:
    def __init__(self, tensors: Tensors, options: Options, shape: Shape, dtype: torch.dtype) -> None:
        self.shape, self.dtype, self.device = shape, dtype, tensors[0].device
        self.plan: Plan | None = None  # for all but empty products, and those with many batch axes
        given = {name: stand_in(tensor) for name, tensor in _named(tensors).items()}
        out = given.setdefault("out", torch.empty(shape, dtype=dtype, device="meta"))
        layout.check_distinct_elements(out)
        names = [name for name in FIELDS if name in given]
        self._operands = [(given[name].shape, given[name].dtype) for name in names if name != "out"]
        self.out_slot, self.spans = names.index("out"), [layout.span_bytes(given[name]) for name in names]
        # Adding in place is safe: each element of the residual is read just before it is written.
        alike = [(given[n].shape, given[n].stride(), given[n].dtype) == (shape, out.stride(), dtype) for n in names]
        self.may_coincide = [same and name in layout.RESULTS for name, same in zip(names, alike, strict=True)]
        if out.numel() == 0 or given["x"].shape[-1] == 0:
            return
        folded = layout.fold(layout.as_matrices(given, options.transposed))
        if folded["x"].dim() > layout.MAX_BATCH_AXES + 2:
            return
        machine, problem = machine_of(str(self.device)), problem_of(folded, options, self.device.type)
        fields: dict[str, Any] = {"bias": None, "residual": None, **folded}
        args = LinearArgs(
            **fields, alpha=Scalar.at(0), beta=Scalar.at(1), activation=options.activation, machine=machine
        )

        def make(candidate: Candidate) -> Plan:
            launches = candidate.kernel.launches(problem, args, candidate.config)
            return Plan(launches, [given[name] for name in names], machine, self.device)

        def as_measured() -> bool:
            """Only matmul has an alpha."""
            return options.transposed and layouts_of(args) == layouts_of(inputs(problem, machine, "meta"))

        self.choice, self.plan = choice.choose(problem, machine, make, options.kernel, options.config, as_measured)

    def is_for(self, operands: list[torch.Tensor], out: torch.Tensor) -> bool:
        same_output = (self.shape, self.dtype) == (out.shape, out.dtype)
        return same_output and self._operands == [(each.shape, each.dtype) for each in operands]

    def clobbers_input(self, pointers: list[int]) -> bool:
        start = pointers[self.out_slot]
        end = start + self.spans[self.out_slot]
        return any(
            pointer < end and start < pointer + span and not (may_coincide and pointer == start)
            for pointer, span, may_coincide in zip(pointers, self.spans, self.may_coincide, strict=True)
        )


def _run_in_pieces(named: Named, options: Options, scalars: tuple[float, float]) -> None:
    """What no one launch covers: an empty K, or more batch axes than kernels have."""
    views = layout.as_matrices(named, options.transposed)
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
        multiply(tuple(map(piece.get, FIELDS)), options._replace(transposed=True, is_piece=True), scalars)


def with_out(tensors: Tensors, out: torch.Tensor | None) -> Tensors:
    return (*tensors[:OUT], out, *tensors[OUT + 1 :])


def multiply(
    tensors: Tensors,
    options: Options,
    scalars: tuple[float, float],
    check: Callable[..., tuple[Shape, torch.dtype]] | None = None,
    checked: tuple[Any, ...] = (),
) -> torch.Tensor:
    """`check(tensors, *checked)` runs on a layout's first call, and gives the output's shape and dtype."""
    if options.config is not None:
        options = options._replace(config=Config(options.config))
    key: list[Any] = [options, checked]
    present, pointers = [], []
    try:
        for tensor in tensors:
            if tensor is None:
                key.append(None)
            else:
                pointer = tensor.data_ptr()
                key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, pointer % ALIGNMENT
                present.append(tensor)
                pointers.append(pointer)
        call = calls.known.get(tuple(key))
    except (AttributeError, TypeError, RuntimeError):
        if check:
            check(tensors, *checked)  # says what is wrong in the user's terms
        if options.kernel is not None:
            find(options.kernel)
        raise
    out = tensors[OUT]
    if call is None:
        shape, dtype = check(tensors, *checked) if check else (tuple(out.shape), out.dtype)
        if options.formats and not options.is_piece:
            _check_quantized(_named(tensors), options.formats)
        call = calls.remember(tuple(key), Call(tensors, options, shape, dtype))

    if out is None:
        out = torch.empty(call.shape, dtype=call.dtype, device=call.device)
        present.insert(call.out_slot, out)
        pointers.insert(call.out_slot, out.data_ptr())
    elif call.clobbers_input(pointers):
        return out.copy_(multiply(with_out(tensors, torch.empty_like(out)), options, scalars))
    if call.plan is not None:
        call.plan.run(present, pointers, scalars)
        calls.last.choice, calls.last.call = call.choice, call
    elif out.numel():
        _run_in_pieces(_named(with_out(tensors, out)), options, scalars)
    return out
