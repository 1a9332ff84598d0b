"""Every Element that a file here defines, alone or in a tuple, is registered. Adding the file is all that it takes."""

import importlib
import pkgutil

from ..element import ELEMENTS, Element

__all__ = ["ELEMENTS"]

_modules = [importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__)]
_values = [value for module in _modules for value in vars(module).values()]
_found = [
    each for value in _values for each in (value if type(value) is tuple else [value]) if isinstance(each, Element)
]
ELEMENTS.update({each.name: each for each in sorted(_found, key=lambda each: (-each.bits, each.is_integer))})
