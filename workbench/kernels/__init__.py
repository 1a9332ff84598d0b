"""The kernels, one folder for each family.

In a checkout they live in the top-level `kernels/`; a wheel copies them here. That folder is never
imported under its own name, which belongs to a package that transformers uses.
"""

from pathlib import Path

_here = Path(__file__).parent
if not (_here / "common").is_dir():
    __path__.append(str(_here.parents[1] / "kernels"))
