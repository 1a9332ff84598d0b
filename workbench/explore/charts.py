"""A chart whose whole figure is one value, so that a view which opens late, or again, is right."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import ipywidgets as widgets
import traitlets
from plotly.io.json import to_json_plotly
from plotly.offline import get_plotlyjs

from . import notebook

Figure = dict[str, Any]  # plotly's `data` and `layout`; or `empty`, the reason why there is nothing to draw
Point = Mapping[str, Any]  # `x`, `y`, `customdata`, and the name of its `trace`

# The page puts its theme's colours in their place.
INK, FAINT, GRID, PAPER = (
    f"var(--jp-{each})" for each in ("ui-font-color1", "ui-font-color2", "border-color2", "layout-color1")
)
BLUE, ORANGE, GREEN, PINK, SKY, RED = COLOURS = ("#1a85c8", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
AXIS = {"showline": True, "linecolor": INK, "ticks": "outside", "tickcolor": INK, "automargin": True}
AXIS |= {"showgrid": False, "gridcolor": GRID, "zeroline": False, "title": {"standoff": 6}}
TEMPLATE = {
    "font": {"color": INK},
    "colorway": COLOURS,
    "paper_bgcolor": PAPER,
    "plot_bgcolor": PAPER,
    "title": {"font": {"size": 14}, "x": 0.01, "y": 1, "yanchor": "top", "pad": {"t": 8}},
    "xaxis": AXIS,
    "yaxis": AXIS,
    "shapedefaults": {"line": {"color": INK}},
    "modebar": {"bgcolor": PAPER, "color": FAINT, "activecolor": INK},
}
MARGIN = {"l": 60, "r": 10, "t": 40, "b": 45}
LEGEND_ABOVE = {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"}


def figure(data: list[dict[str, Any]], title: str, height: int, **layout: Any) -> Figure:
    usual = {"title": {"text": title}, "height": height, "margin": MARGIN}
    return {"data": data, "layout": usual | layout}


def empty(reason: str) -> Figure:
    return {"empty": reason}


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, **more}


def axes_of(panel: int) -> dict[str, str]:
    """Puts a trace in this panel of a layout's grid."""
    return {f"{each}axis": each + (str(panel + 1) if panel else "") for each in "xy"}


def panel_layout(panel: int, across: dict[str, Any], down: dict[str, Any]) -> dict[str, Any]:
    return {f"{each}axis{panel + 1 if panel else ''}": given for each, given in zip("xy", (across, down), strict=True)}


class _Plotly(anywidget.AnyWidget):
    """plotly.js, from the installed package. All charts share one, and it has no view."""

    _esm = (
        f"const module = {{ exports: {{}} }}, define = undefined;\n{get_plotlyjs()};\n"
        "(globalThis.workbenchPlotly ??= Promise.withResolvers()).resolve(module.exports);\nexport default {};"
    )
    _shared: ClassVar["_Plotly | None"] = None

    @classmethod
    def shared(cls) -> "_Plotly":
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls()
        return cls._shared


class Chart(anywidget.AnyWidget):
    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    # In a plain widget: where a busy page takes 2 s to load an anywidget, that never gets another message.
    spec = traitlets.Instance(widgets.Label).tag(sync=True, **widgets.widget_serialization)
    # Some front ends load only the widgets that a shown one refers to.
    library = traitlets.Instance(_Plotly).tag(sync=True, **widgets.widget_serialization)

    def __init__(self) -> None:
        super().__init__(spec=widgets.Label("{}"), library=_Plotly.shared())
        self.on_click: Callable[[Point], object] = lambda _: None
        self.on_shown: Callable[[], object] = self.spec.send_state
        self.on_msg(self._receive)

    def _receive(self, _: object, message: Mapping[str, Any], buffers: object) -> None:
        if message.get("event") == "click":
            self.on_click(message["point"])
        elif message.get("event") == "shown":
            self.on_shown()

    def close(self) -> None:
        if self.comm is not None:
            super().close()
            for part in notebook.parts_of(self)[1:]:
                part.close()

    @property
    def figure(self) -> Figure:
        found: Figure = json.loads(self.spec.value)
        return found

    @figure.setter
    def figure(self, given: Figure) -> None:
        themed = {"layout": given["layout"] | {"template": {"layout": TEMPLATE}}} if "layout" in given else {}
        self.spec.value = to_json_plotly(given | themed, engine="json")


def chart(figure: Any) -> Chart:
    """Shows a plotly figure as the explorers show theirs: as wide as its column, and in the page's theme."""
    if not hasattr(figure, "to_plotly_json") or "layout" not in (given := figure.to_plotly_json()):
        raise TypeError(f"figure is a {type(figure).__name__}; it must be a plotly figure")
    made = Chart()
    margin = MARGIN | given["layout"].get("margin", {})
    made.figure = {"data": given["data"], "layout": {"height": 400} | given["layout"] | {"margin": margin}}
    return notebook.owned_by_cell(made)
