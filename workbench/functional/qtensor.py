"""QTensor: a tensor in a quantized format."""

from typing import Any, NoReturn

import torch

from ..formats import DTYPES, Format, parse_narrow, reference
from .checks import FLOATS, check_parts, check_tensor, scale_dtypes
from .codes import pack, unpack
from .readonly import ReadOnly, read_only
from .scaling import dequantize_bytes


def quantized_format(given: object) -> Format:
    form = parse_narrow(given)
    if not form.quantized:
        raise ValueError(f"format is {form.name!r}, which has no codes; use tensor.to({DTYPES[form.name]})")
    return form


def block_values(argument: str, given: Any, form: Format, like: torch.Tensor) -> torch.Tensor:
    """Scales or zero points in the format's own shape. Only axes of one entry may be left out or added."""
    shape = form.scale_shape(tuple(like.shape))
    if isinstance(given, (int, float)):
        return torch.full(shape, given, device=like.device)
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{argument} is a {type(given).__name__}; it must be a number or a torch.Tensor")
    if given.device != like.device:
        raise ValueError(f"{argument} is on {given.device} and the tensor on {like.device}; use one device")
    same_rank = given.dim() == len(shape)
    if tuple(given.shape) != shape and (
        same_rank or [s for s in given.shape if s != 1] != [s for s in shape if s != 1]
    ):
        raise ValueError(
            f"{argument} has shape {tuple(given.shape)}; "
            f"for {form.name} on shape {tuple(like.shape)} it must be {shape}"
        )
    return given.reshape(shape)


def stored_scales(scales: torch.Tensor, form: Format) -> torch.Tensor:
    """The kernels for 8-bit codes read fp32 scales; widening loses nothing."""
    if scales.dtype == torch.uint8 and form.rule.dtype is not None:  # their bits, as checkpoints keep them
        return scales.view(form.rule.dtype)
    if scales.is_complex() or scales.dtype in (torch.uint8, torch.int8, torch.bool):
        raise TypeError(f"the scales have dtype {scales.dtype}; for {form.name} they must be floating-point numbers")
    if form.is_preset or not form.rule.dtype:
        return scales if scales.dtype in scale_dtypes(form) else scales.float()
    return scales.to(form.rule.dtype)


def checked_tensor_scale(given: Any, form: Format, like: torch.Tensor, by_row: bool) -> torch.Tensor | None:
    if given is None:
        return None
    if not form.rule.has_tensor_scale:
        raise ValueError(f"tensor_scale is given, but it goes with e4m3 scales, as nvfp4 has; not with {form.label}")
    found, rows = torch.as_tensor(given, device=like.device).detach().float(), (*like.shape[:-1], 1)
    if found.numel() != 1 and not (by_row and form.block_rows == 1 and found.shape == rows):
        raise ValueError(
            f"tensor_scale has shape {tuple(found.shape)}; it must be one number" + f", or {rows}" * by_row
        )
    return found.reshape(()) if found.numel() == 1 else found


def integers(argument: str, given: torch.Tensor, form: Format) -> torch.Tensor:
    """Within a CUDA graph or compiled code, values cannot be read, and so saturate."""
    lowest = 0 if form.dtype == torch.uint8 else -(2 ** (form.bits - 1))
    highest = lowest + 2**form.bits - 1
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{argument} has dtype {given.dtype}; for {form.name} it must be an integer dtype")
    if given.numel() == 0 or (form.bits == 8 and given.dtype == form.dtype):
        return given.to(form.dtype)
    if torch.compiler.is_compiling() or given.is_meta or (given.is_cuda and torch.cuda.is_current_stream_capturing()):
        return given.long().clamp(lowest, highest).to(form.dtype)
    if int(given.min()) < lowest or int(given.max()) > highest:
        raise ValueError(
            f"{argument} runs from {int(given.min())} to {int(given.max())}; {form.name} holds {lowest} to {highest}"
        )
    return given.to(form.dtype)


def _order(group_index: Any, form: Format, codes: torch.Tensor) -> torch.Tensor | None:
    """The order of K that makes each group a run. None if they already are."""
    length, group = codes.shape[-1], form.block_cols
    if not form.is_integer:
        raise ValueError(f"group_index is given, but it goes with just the integer formats, not {form.name}")
    check_tensor("group_index", group_index, (torch.int32, torch.int64))
    if tuple(group_index.shape) != (length,):
        raise ValueError(f"group_index has shape {tuple(group_index.shape)}; it must have shape ({length},)")
    groups, order = group_index.to(codes.device).sort(stable=True)
    places = torch.arange(length, device=codes.device)
    if not torch.equal(groups.long(), places // (group or max(length, 1))):
        raise ValueError(
            f"group_index runs from {int(groups[0])} to {int(groups[-1])}; for {form.name} it must name each group "
            f"from 0 to {(length - 1) // (group or length)} just {group or length} times, and a short last one fewer"
        )
    return None if torch.equal(order, places) else order.int()


def _fixed(name: str) -> Any:
    def refuse(self: object, value: object) -> NoReturn:
        raise AttributeError(f"a QTensor's {name} cannot be replaced; make another with wb.QTensor.from_codes")

    def read(self: Any) -> Any:
        return getattr(self, f"_{name}")

    return property(read, refuse)


class QTensor:
    """value = (code - zero) · scale, with one scale and zero point for each block. Make one with `wb.quantize`.

    Its parts cannot be replaced. A change in place to one of them either takes effect or raises.
    """

    scales: torch.Tensor = _fixed("scales")
    zeros: torch.Tensor | None = _fixed("zeros")
    tensor_scale: torch.Tensor | None = _fixed("tensor_scale")
    shape: torch.Size = _fixed("shape")
    dtype: torch.dtype = _fixed("dtype")  # what it was quantized from

    def __init__(
        self,
        stored: reference.Quantized,
        form: Format,
        dtype: torch.dtype,
        shape: torch.Size,
        order: torch.Tensor | None = None,  # with act-order, the place along K of each stored code
    ) -> None:
        self._stored, self._scales, self._zeros, self._tensor_scale = stored
        self._form, self._dtype, self._shape, self._order = form, dtype, shape, order

    @classmethod
    def _packing(
        cls, parts: reference.Quantized, form: Format, dtype: torch.dtype, order: torch.Tensor | None = None
    ) -> "QTensor":
        stored = pack(parts.codes, form.bits) if form.bits < 8 else parts.codes
        return cls(parts._replace(codes=stored), form, dtype, parts.codes.shape, order)

    def _parts(self) -> reference.Quantized:
        return reference.Quantized(self._stored, self._scales, self._zeros, self._tensor_scale)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled the fixed parts under their public names, and a format with other fields."""
        for name, part in state.items():
            vars(self)[f"_{name}" if isinstance(vars(QTensor).get(name), property) else name] = part
        self._form = parse_narrow(self._form.name)

    def _standing_for(self, dtype: torch.dtype) -> "QTensor":
        return QTensor(self._parts(), self._form, dtype, self._shape, self._order)

    @classmethod
    def from_codes(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor | float,
        format: str,
        zeros: torch.Tensor | int | None = None,
        *,
        tensor_scale: torch.Tensor | float | None = None,
        dtype: torch.dtype | None = None,
        group_index: torch.Tensor | None = None,
    ) -> "QTensor":
        """From unpacked codes. `dtype` is what it stands for: by default the scales', or else fp32.

        `group_index` is GPTQ's `g_idx`, for act-order: the group of each place along the last axis.
        """
        form = quantized_format(format)
        if not isinstance(codes, torch.Tensor) or codes.dim() == 0:
            raise TypeError(f"codes is {codes!r}; it must be a torch.Tensor with at least one axis")
        codes = codes.clone() if isinstance(codes, ReadOnly) else codes
        if not form.dtype.is_floating_point:
            codes = integers("codes", codes, form)
        elif codes.dtype != form.dtype:
            raise TypeError(f"codes has dtype {codes.dtype}; for {form.name} it must be {form.dtype}")
        if (zeros is not None) != form.asym:
            raise ValueError(f"zeros is {'None' if form.asym else 'given'}, but it goes with just the /asym formats")
        scales = block_values("scales", scales, form, codes)
        if dtype is None:
            dtype = scales.dtype if scales.dtype in FLOATS else torch.float32
        if dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype}; it must be torch.float16, torch.bfloat16 or torch.float32")
        order = None if group_index is None else _order(group_index, form, codes)
        parts = reference.Quantized(
            codes if order is None else codes[..., order],
            stored_scales(scales, form),
            None if zeros is None else integers("zeros", block_values("zeros", zeros, form, codes), form),
            checked_tensor_scale(tensor_scale, form, codes, by_row=True),
        )
        return cls._packing(parts, form, dtype, order)

    @property
    def format(self) -> str:
        return self._form.label

    @property
    def device(self) -> torch.device:
        return self._stored.device

    def _unpacked(self) -> torch.Tensor:
        form = self._form
        return self._stored if form.bits == 8 else unpack(self._stored, form.bits, self.shape[-1], form.dtype)

    def _in_given_order(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._order is None else tensor[..., self._order.argsort()]

    @property
    def codes(self) -> torch.Tensor:
        """Unpacked. A small float's are its bit patterns, and a codebook's are places in it."""
        codes = self._in_given_order(self._unpacked())
        return codes if codes is self._stored else read_only(codes)

    @property
    def group_index(self) -> torch.Tensor | None:
        """None unless it has act-order."""
        return None if self._order is None else read_only(self._order.argsort().int() // self._form.block_cols)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if isinstance(part, torch.Tensor))

    def to(self, device: torch.device | str | int) -> "QTensor":
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device is {device!r}; it must be a device. For other dtypes, use dequantize(dtype)")
        moved = object.__new__(QTensor)
        vars(moved).update({k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in vars(self).items()})
        return moved

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = self.dtype if dtype is None else dtype
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or float64")
        check_parts("this QTensor", self._form, tuple(self._shape), self._parts(), self._order)
        if self._form.is_plain_byte and dtype != torch.float64:
            return self._in_given_order(dequantize_bytes(self._stored, self.scales, self._form, dtype))
        parts = self._parts()._replace(codes=self._unpacked())
        return self._in_given_order(reference.dequantize(parts, self._form, dtype))

    def __repr__(self) -> str:
        return f"QTensor({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
