"""Widgets for JupyterLab. Nothing else in the package imports ipywidgets or plotly."""

from importlib.util import find_spec

if missing := [name for name in ("ipywidgets", "plotly", "anywidget") if find_spec(name) is None]:
    raise ImportError(f"wb.explore needs {', '.join(missing)}. Install with: pip install ipywidgets plotly anywidget")

from .accumulation_explorer import accumulation
from .model_explorer import model
from .precision_explorer import precision
from .start import machine
from .throughput_explorer import throughput
from .tile_explorer import tiles

__all__ = ["accumulation", "machine", "model", "precision", "throughput", "tiles"]
