"""Number formats: elements, scale rules, their names, the reference quantizers, and bit packing."""

from .elements import ELEMENTS
from .names import DTYPES, STORAGE_NAMES, Format, codebook, format_name, parse, parse_narrow
from .scale_rules import ScaleOptions

__all__ = [
    "DTYPES",
    "ELEMENTS",
    "STORAGE_NAMES",
    "Format",
    "ScaleOptions",
    "codebook",
    "format_name",
    "parse",
    "parse_narrow",
]
