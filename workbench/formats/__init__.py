"""Number formats: their names, the reference quantizers, and bit packing."""

from .names import DTYPES, STORAGE_NAMES, Format, format_name, parse, parse_narrow

__all__ = ["DTYPES", "STORAGE_NAMES", "Format", "format_name", "parse", "parse_narrow"]
