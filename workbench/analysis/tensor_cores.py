"""wb.simulate: the sums of NVIDIA's tensor cores, bit for bit, on a CPU.

One step takes a few exact products and the running sum. It aligns them all to the largest, drops the bits that fall
off, adds exactly, and truncates the result. A product's size is the sum of its factors' exponents, not renormalized.
The figures are those that Microsoft's MMA-Sim found by probing each chip.
"""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..backends.cpp.caller import call
from ..backends.cpp.compiler import lack
from ..core import CppFunction, Launch, cdiv
from ..core.problem import ACCUMULATIONS, check_one_of
from ..core.progress import progress_bar
from ..formats import Format, parse, reference
from ..functional import QTensor
from ..functional.checks import FLOATS, FP8, check_tensor

LANES = 32  # as in the C++
PROMOTED_EVERY = 128
PRODUCTS_AT_ONCE = 2**29  # between chances to interrupt
QUIET_NAN = 0x7FFFFFFF


class Rule(NamedTuple):
    step: int  # products
    aligned: int  # fraction bits that a term keeps beside the largest
    kept: int = 23  # fraction bits of the result
    group: int = 1  # products that are added exactly, before they are aligned


_AMPERE = {"fp16": Rule(8, 24), "bf16": Rule(8, 24), "tf32": Rule(4, 24)}
_HOPPER = {"fp16": Rule(16, 25), "bf16": Rule(16, 25), "tf32": Rule(8, 25)}
_BLACKWELL = _HOPPER | dict.fromkeys(("FP8", "FP6", "MX"), Rule(32, 25))
_BLACKWELL |= dict.fromkeys(("mxfp4", "nvfp4"), Rule(64, 35, group=16))
RULES = {
    "sm_70": {"fp16": Rule(4, 23)},
    "sm_75": {"fp16": Rule(8, 24)},
    **dict.fromkeys(("sm_80", "sm_86", "sm_87"), _AMPERE),
    "sm_89": _AMPERE | {"FP8": Rule(16, 13, kept=13)},
    "sm_90": _HOPPER | {"FP8": Rule(32, 13, kept=13)},
    **dict.fromkeys(("sm_100", "sm_120"), _BLACKWELL),
}
# Of a normal value. A subnormal one counts as that large.
LEAST_EXPONENTS = {"fp16": -14, "bf16": -126, "tf32": -126, "e5m2": -14, "e4m3": -6, "e3m2": -2, "e2m3": 0, "e2m1": 0}
ELEMENTS_OF = dict(zip((*FLOATS, *FP8), ("fp16", "bf16", "tf32", "e4m3", "e5m2"), strict=True))


class _Operand(NamedTuple):
    element: str
    codes: torch.Tensor  # their values, as [rows, K]
    form: Format | None = None
    scales: torch.Tensor | None = None  # [rows, blocks]
    tensor_scale: torch.Tensor | None = None

    @property
    def label(self) -> str:
        return self.form.label if self.form else self.element

    @property
    def block(self) -> int:
        return self.form.block_cols if self.form else 0

    @property
    def scale_type(self) -> str:
        """Of scales that the tensor cores apply themselves; else empty."""
        ending = self.block, self.form and self.form.rule.dtype
        return {(32, torch.float8_e8m0fnu): "e8m0", (16, torch.float8_e4m3fn): "e4m3"}.get(ending, "")  # type: ignore[arg-type]


def _operand(name: str, given: object) -> _Operand:
    if not isinstance(given, QTensor):
        check_tensor(name, given, (*FLOATS, *FP8))
        assert isinstance(given, torch.Tensor)
        values = given.detach().cpu().float().reshape(math.prod(given.shape[:-1]), given.shape[-1])
        is_tf32 = given.dtype == torch.float32
        return _Operand(
            ELEMENTS_OF[given.dtype],
            (values.resolve_neg().view(torch.int32) & -(2**13)).view(torch.float32) if is_tf32 else values,
        )
    form, held = parse(given.format), given.to("cpu")
    if form.element.name not in LEAST_EXPONENTS:
        raise ValueError(
            f"{name} is in {form.label}; it must be in FP8, FP6 or FP4"
            + (". Sums of integers are exact on every chip" if form.is_integer else "")
        )
    rows, (*_, length) = math.prod(held.shape[:-1]), held.shape
    scales = reference.spread(held.scales.detach().float(), form, tuple(held.shape)).expand(held.shape)
    blocks = scales.reshape(rows, length)[:, :: form.block_cols or max(1, length)]
    second = None if held.tensor_scale is None else held.tensor_scale.reshape(-1, 1)
    return _Operand(form.element.name, form.element.decode(held.codes).reshape(rows, length), form, blocks, second)


def _kind(x: _Operand, weight: _Operand) -> str:
    """The instruction that takes both; empty if there is none."""
    elements, scale_types = {x.element, weight.element}, {x.scale_type, weight.scale_type}
    if elements & {"fp16", "bf16", "tf32"}:
        return x.element if len(elements) == 1 else ""
    if scale_types == {""}:
        return "FP8" if elements <= {"e4m3", "e5m2"} else "FP6"
    if scale_types == {"e8m0"}:
        return "mxfp4" if elements == {"e2m1"} else "MX"
    return "nvfp4" if scale_types == {"e4m3"} and elements == {"e2m1"} else ""


def _binades(values: torch.Tensor, least_exponent: int) -> torch.Tensor:
    exponents = (values.frexp().exponent - 1).clamp_min(least_exponent).long()
    return ((exponents + 1023) << 52).view(torch.float64) * (values != 0)


def _terms(operand: _Operand, rule: Rule) -> tuple[torch.Tensor, torch.Tensor]:
    """Values and their binades, with the scales that the tensor cores apply, padded to whole steps."""
    values = operand.codes.double()
    binades = _binades(values, LEAST_EXPONENTS[operand.element]) if rule.group == 1 else (values != 0).double()
    if operand.scale_type and operand.scales is not None:
        scales = operand.scales.double().repeat_interleave(operand.block, 1)[:, : values.shape[1]]
        values, binades = values * scales, binades * _binades(scales, LEAST_EXPONENTS.get(operand.scale_type, -127))
    padding = 0, -values.shape[1] % rule.step
    return F.pad(values, padding), F.pad(binades, padding)


def _factors(operand: _Operand, run: int, runs: int) -> torch.Tensor:
    """[rows, runs]: the scales by which a kernel multiplies each run's sum."""
    if not operand.block or operand.scale_type or operand.scales is None:
        return operand.codes.new_ones(len(operand.codes), runs)
    return operand.scales[:, torch.arange(runs, device="cpu") * run // operand.block]


def _last_factors(operand: _Operand) -> list[torch.Tensor]:
    return [each for each in (None if operand.block else operand.scales, operand.tensor_scale) if each is not None]


@cache
def _function() -> CppFunction:
    source = Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    return CppFunction("simulate", source, ("-march=native", "-ffp-contract=off"))


def _sums(x: _Operand, weight: _Operand, rule: Rule, run: int) -> torch.Tensor:
    if reason := lack():
        raise RuntimeError(f"wb.simulate is compiled. {reason}")
    rows, (m, n) = _terms(x, rule), (len(x.codes), len(weight.codes))
    k, padded = rows[0].shape[1], (0, 0, 0, -n % LANES)
    cols = [F.pad(each, padded).unflatten(0, (-1, LANES)).mT.contiguous() for each in _terms(weight, rule)]
    x_factors, factors = (_factors(each, run or k, cdiv(k, run or k)).contiguous() for each in (x, weight))
    factors = F.pad(factors, padded).T.contiguous()
    out, height = factors.new_zeros(m, factors.shape[1]), cdiv(PRODUCTS_AT_ONCE, n * k)
    # Beside zeros alone, a term is aligned as if the sum were as small as this.
    least_binade = 2.0 ** (-108 - rule.aligned if rule.group == 1 else -139)
    numbers = out.shape[1], k, run or k, rule.step, rule.group, 2.0**rule.aligned, 2.0**rule.kept, least_binade
    with progress_bar("Simulating", "row", m, leave=False, disable=m <= 8 * height or None) as bar:
        for values, binades, by_run, part in zip(
            *(each.contiguous().split(height) for each in (*rows, x_factors, out)), strict=True
        ):
            call(Launch(_function(), (), (values, binades, *cols, by_run, factors, part, len(part), *numbers)))
            bar.update(len(part))
    return out[:, :n]


def simulate(
    x: torch.Tensor | QTensor, weight: torch.Tensor | QTensor, *, chip: str = "sm_90", accumulate: str = "accurate"
) -> torch.Tensor:
    """`x @ weight.T` in fp32, with the very bits that this chip's tensor cores give. It runs on the CPU.

    x is [..., K] and the weight [N, K]: both in fp16, in bf16 or in fp32, which is read as tf32; or both in FP8, FP6 or
    FP4, as QTensors or as tensors of FP8. One sum runs from the first term to the last, as in a kernel that does not
    split K. With `accumulate="accurate"`, sums of FP8 move into fp32 every 128 terms.
    """
    check_one_of("chip", chip, tuple(RULES))
    check_one_of("accumulate", accumulate, ACCUMULATIONS)
    a, b = _operand("x", x), _operand("weight", weight)
    if len(weight.shape) != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; beside x it must be [N, {x.shape[-1]}]")
    if not (rule := RULES[chip].get(kind := _kind(a, b))):
        able = ", ".join(each for each, rules in RULES.items() if kind in rules)
        raise ValueError(
            f"x is in {a.label} and weight in {b.label}, which the tensor cores of {chip} do not multiply; "
            + (f"those of {able} do" if able else "no chip's do, so convert one to the other's format")
        )
    blocks = [each.block for each in (a, b) if each.block and not each.scale_type]
    run = math.gcd(PROMOTED_EVERY, *blocks) if blocks or (kind == "FP8" and accumulate == "accurate") else 0
    if run % rule.step:
        raise ValueError(f"a scale changes after {min(blocks)} terms; on {chip} that must be a multiple of {rule.step}")
    if not (a.codes.numel() and b.codes.numel()):
        return a.codes.new_zeros(*x.shape[:-1], len(b.codes))
    out = _sums(a, b, rule, run)
    for factor in (*_last_factors(a), *(each.T for each in _last_factors(b))):
        out = out * factor
    bits = out.contiguous().view(torch.int32).masked_fill(out.isnan(), QUIET_NAN)
    return bits.view(torch.float32).reshape(*x.shape[:-1], -1)
