"""Reads sizes, formats and flags as people and other programs spell them."""

import re
from decimal import Decimal

from ..core.files import keyword
from ..core.problem import LARGEST_SIZE
from ..formats import format_name

# A bare 8-bit dtype says nothing of scales. Those per row are the usual ones.
DTYPES = {
    "bf16": ("bfloat16", "bf16"),
    "fp16": ("float16", "fp16", "half", "f16"),
    "fp32": ("float32", "fp32", "float", "f32"),
    "e4m3/row": ("float8_e4m3fn", "float8_e4m3fnuz", "e4m3", "fp8"),
    "e5m2/row": ("float8_e5m2", "float8_e5m2fnuz", "e5m2"),
    "int8/row": ("int8", "i8"),
}
SPELLINGS = {spelling: name for name, spellings in DTYPES.items() for spelling in spellings}
NO = ("", "false", "f", "no", "n", "none", "null", "nan", "-", "falsch", "faux", "falso")
YES = (
    "true",
    "t",
    "yes",
    "y",
    "x",
    "wahr",
    "vrai",
    "verdadero",
    "vero",
)  # with what spreadsheets write in other languages


def size(column: str, text: str) -> int:
    """A size is a whole number, so 4,096 and 4.096 can only be 4096. But 4.000 may be 4 or 4000."""
    bare = keyword(text).removeprefix("'").removeprefix("+")
    readings = set()
    if grouped := re.fullmatch(r"([1-9]\d{0,2}([.,'’_\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,]0+)?", bare):
        readings.add(int(re.sub(r"\D", "", grouped[1])))
    if plain := re.fullmatch(r"(\d{1,15})(?:[.,]0*)?", bare):
        readings.add(int(plain[1]))
    if scientific := re.fullmatch(r"(\d(?:[.,]\d{1,30})?)[eE]\+?(\d{1,2})", bare):
        value = Decimal(f"{scientific[1].replace(',', '.')}e{scientific[2]}")
        if int(value.as_tuple().exponent) > 0:
            raise ValueError(f"{column} is {text!r}, which a spreadsheet may have rounded; write all its digits")
        readings |= {int(value)} if value == int(value) else set()
    if len(readings) > 1:
        raise ValueError(
            f"{column} is {text!r}, which may be {min(readings)} or {max(readings)}; write just its digits"
        )
    if not readings or not 0 < min(readings) <= LARGEST_SIZE:
        raise ValueError(f"{column} is {text[:40]!r}; it must be a whole number from 1 to 2^40")
    return min(readings)


def number_format(column: str, text: str) -> str:
    bare = keyword(text).removeprefix("torch.")
    return SPELLINGS.get(bare) or format_name(bare, column)


def is_size(text: str) -> bool:
    try:
        return bool(size("", text))
    except ValueError:
        return False


def flag(column: str, text: str) -> bool:
    """Some files give a bias by its length, and a transposition as BLAS's N or T."""
    bare = keyword(text)
    if re.fullmatch(r"\d[\d.,'’_\s]*(e[-+]?\d+)?", bare):
        return bool(re.search("[1-9]", bare.partition("e")[0]))
    if bare not in (*NO, *YES):
        raise ValueError(f"{column} is {text[:40]!r}; it must be true, false, empty or a length")
    return bare in YES
