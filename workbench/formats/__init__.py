"""Number formats: their names, the reference quantizers, and bit packing."""

from .names import DTYPES, STORAGE_NAMES, Format, format_name, parse

__all__ = ["DTYPES", "STORAGE_NAMES", "Format", "format_name", "parse"]
