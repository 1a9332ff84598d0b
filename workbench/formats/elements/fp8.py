"""OCP's 8-bit floats."""

from functools import partial

import torch

from ..element import Element

_fp8 = partial(Element, bits=8, native=True, least_arch=89, nan_code=0x7F)

E4M3 = _fp8("e4m3", torch.float8_e4m3fn, largest=448, aliases=("fp8",), usual_blocks=("tensor", "row", "128x128"))
E5M2 = _fp8("e5m2", torch.float8_e5m2, largest=57344, usual_blocks=("row",))
