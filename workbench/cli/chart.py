"""The scoreboard at a glance: an SVG with a line for each table and a dot for each case, drawn from the page itself."""

import math
import re
from collections.abc import Iterator
from statistics import geometric_mean
from xml.etree import ElementTree

from ..benchmarks.sheets import BEFORE_CONVERTING, PREDICTION
from .page import BLOCK

# Their ratios are not of times, or not to the strongest peer.
LEFT_OUT = ("widths", "nf4", "experts-mxfp4", "autotune", "model", "cpu-model", "Other formats")
WIDTH, LINE, LEFT, RIGHT, TOP = 900, 24, 350, 870, 52
TICKS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6)
WON, LOST, INK, FAINT = "#2a78b5", "#d1492e", "#222", "#ddd"


def ratios_of(page: str) -> Iterator[tuple[str, list[float]]]:
    """Each table's title, and its cases' ratios. Where a case has several peers, that to the fastest."""
    for block in BLOCK.finditer(page):
        for title, table in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", block[0], re.MULTILINE):
            header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
            cases = [
                [cell for name, cell in zip(header, row, strict=False) if name == "Ratio" and cell]
                for row in rows
                if {PREDICTION, BEFORE_CONVERTING}.isdisjoint(row)
            ]
            if any(cases) and block[1] not in LEFT_OUT and title not in LEFT_OUT:
                name = "CPU, " * block[1].startswith("cpu") + title.partition(": mean")[0]
                yield name, [min(float(cell.removesuffix("×")) for cell in case) for case in cases if case]


def _place(ratio: float) -> float:
    share = math.log(min(max(ratio, TICKS[0]), TICKS[-1]) / TICKS[0], TICKS[-1] / TICKS[0])
    return round(LEFT + share * (RIGHT - LEFT), 1)


def chart_of(page: str) -> str:
    tables = list(ratios_of(page))
    height = TOP + LINE * len(tables) + 8
    picture = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}")
    picture.set("style", f"font: 12px sans-serif; background: white; fill: {INK}")

    def add(tag: str, text: str | None = None, **traits: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in traits.items()}
        ElementTree.SubElement(picture, tag, named).text = text

    add("text", "The peer's time over ours: a dot for each case, and a bar for their mean", x=LEFT, y=18)
    for tick in TICKS:
        add("line", x1=_place(tick), x2=_place(tick), y1=TOP - 4, y2=height - 6, stroke=INK if tick == 1 else FAINT)
        add("text", f"{tick}×", x=_place(tick), y=TOP - 10, text_anchor="middle")
    for index, (title, ratios) in enumerate(tables):
        middle, mean = TOP + LINE * index + LINE // 2, geometric_mean(ratios)
        add("text", title if len(title) < 52 else f"{title[:49]}…", x=LEFT - 12, y=middle + 4, text_anchor="end")
        for ratio in ratios:
            add("circle", cx=_place(ratio), cy=middle, r=4, fill=LOST if ratio < 1 else WON, opacity=0.5)
        add("line", x1=_place(mean), x2=_place(mean), y1=middle - 9, y2=middle + 9, stroke=INK, stroke_width=2)
    ElementTree.indent(picture, "")
    return ElementTree.tostring(picture, "unicode") + "\n"
