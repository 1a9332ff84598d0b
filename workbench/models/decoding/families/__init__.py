"""The models that the decoder knows. A file here with a `MODEL` and a `block` adds one.

Its `UNSUPPORTED`, if any, names settings of the config that must be None.
"""

import importlib
import pkgutil
from typing import Any

_modules = [importlib.import_module(f".{each.name}", __name__) for each in pkgutil.iter_modules(__path__)]
FAMILIES: dict[str, Any] = {module.MODEL: module for module in _modules}
