"""Imports the optional packages when they are first used."""

import importlib
from typing import Any


def needed(package: str, user: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f'{user} needs {package}. Install with: pip install "gemm-workbench[models]"') from error
