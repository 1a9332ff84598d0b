"""Every Element that a file here defines is registered. Adding the file is all that it takes."""

import importlib
import pkgutil

from ..element import ELEMENTS, Element

__all__ = ["ELEMENTS"]

_modules = [importlib.import_module(f".{found.name}", __name__) for found in pkgutil.iter_modules(__path__)]
_found = [value for module in _modules for value in vars(module).values() if isinstance(value, Element)]
ELEMENTS.update({element.name: element for element in sorted(_found, key=lambda element: -element.bits)})
