"""Widgets for JupyterLab. Nothing else in the package imports ipywidgets or plotly."""

from importlib.util import find_spec

if missing := [name for name in ("ipywidgets", "plotly", "anywidget") if find_spec(name) is None]:
    raise ImportError(f"wb.explore needs {', '.join(missing)}. Install with: pip install ipywidgets plotly anywidget")

from ..core import progress
from . import job, job_bar, notebook
from .accumulation_explorer import accumulation
from .charts import chart
from .methods_explorer import methods
from .model_explorer import model
from .pair_explorer import kernels
from .precision_explorer import precision
from .start import machine
from .throughput_explorer import throughput
from .tile_explorer import tiles
from .token_chart import token

__all__ = [
    "accumulation",
    "chart",
    "kernels",
    "machine",
    "methods",
    "model",
    "precision",
    "throughput",
    "tiles",
    "token",
]

notebook.listen(job.Job.cancel_any)
progress.on_open.append(job_bar.add_cancel_button)
