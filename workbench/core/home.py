"""Where stored results and compiled kernels live."""

import os
from pathlib import Path


def home() -> Path:
    if chosen := os.environ.get("WORKBENCH_HOME"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gemm-workbench"
