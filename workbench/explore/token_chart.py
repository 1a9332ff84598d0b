"""Where a token's time goes, as a chart."""

from collections.abc import Mapping
from html import escape
from typing import TYPE_CHECKING

import plotly.express as px

from .charts import Chart, chart

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = ["part", "time_us", "floor_us"]


def token(profiles: Mapping[str, "pd.DataFrame"]) -> Chart:
    """Decoders' profiles side by side, under their names: each part's floor, and its time above that."""
    import pandas as pd

    given = list(profiles.values()) if isinstance(profiles, Mapping) else []
    if not given or not all(isinstance(each, pd.DataFrame) and set(COLUMNS) <= set(each) for each in given):
        raise TypeError("profiles must be a dict from names to what a decoder's profile() returns")
    parts = pd.concat({escape(str(name)): each[COLUMNS] for name, each in profiles.items()}, names=["case"])
    parts = parts.groupby(["case", "part"], sort=False).sum()
    parts = parts.assign(floor=parts.min(axis=1), above=(parts.time_us - parts.floor_us).clip(lower=0)).reset_index()
    labels, colours = {"value": "µs a token", "variable": ""}, ["#0072b2", "#e69f00"]
    bars = px.bar(parts, ["floor", "above"], "part", facet_col="case", labels=labels, color_discrete_sequence=colours)
    bars.for_each_annotation(lambda title: title.update(text=title.text.removeprefix("case=")))
    order = [*dict.fromkeys(part for each in sorted(given, key=len, reverse=True) for part in each.part)]
    bars.update_yaxes(autorange="reversed", title=None, categoryorder="array", categoryarray=order)
    return chart(bars.update_layout(height=320, margin={"t": 30}))
