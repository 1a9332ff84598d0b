"""What the GPU's decoders are told of a weight's codes and scales."""

import math
from functools import cache
from typing import NamedTuple

import torch

from workbench.core import Refusal
from workbench.formats import Format
from workbench.formats.scale_rules import RULES
from workbench.ops.linear import LinearArgs

SCALE_TYPES = {rule.dtype: name for name, rule in RULES.items()}


class Levels(NamedTuple):
    magnitude: int  # every code, less its zero point, decodes to below two to this power
    table: tuple[float, ...] = ()  # by code, unless arithmetic gives them
    shrink: int = 0  # the table holds the values times two to this power, so that any fits fp16


@cache
def levels(form: Format, by_table: bool) -> Levels:
    magnitude = form.bits if form.is_integer else math.frexp(form.largest)[1]
    if not by_table:
        return Levels(magnitude)
    values = form.element.decode(torch.arange(2**form.bits, dtype=torch.uint8, device="cpu"))
    return Levels(1, tuple((values * 2.0 ** (1 - magnitude)).tolist()), 1 - magnitude)


def scale_type(args: LinearArgs) -> str:
    """Of gate and up alike. fp32 if they have none."""
    dtypes = {each.dtype for each in (args.weight_scales, args.up_scales) if each is not None} or {torch.float32}
    if len(dtypes) > 1 or not dtypes <= SCALE_TYPES.keys():
        raise Refusal(f"the scales must all be in one of {', '.join(RULES)}")
    return SCALE_TYPES[dtypes.pop()]
