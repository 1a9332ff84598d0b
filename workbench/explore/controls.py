"""The explorers' controls, and those that describe a problem."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from html import escape
from typing import Any

import ipywidgets as widgets

from ..benchmarks.kernels import WIDTHS
from ..core import Problem
from ..core.problem import PRODUCTS
from ..formats import DTYPES, parse
from .explorer import Explorer, Values

STYLE = {"description_width": "initial"}
BESIDE_OTHERS = {"width": "max-content", "max_width": "99%", "margin": "2px 10px 2px 2px"}
WIDE = {"width": "400px", "max_width": "99%"}
NO = "no"
QUANTIZED = (
    ("e4m3/tensor", "e4m3/tensor"),
    ("e4m3/row", "e4m3/row"),
    ("e4m3/g128", "e4m3/128x128"),
    ("e5m2/row", "e5m2/row"),
    ("int8/row", "int8/row"),
)
WEIGHT_ONLY = tuple(("bf16", weight) for weight in (*WIDTHS, "int4/g128/asym", "int4/g32/asym"))
FOR_THE_CPU = tuple((x, f"int{bits}/g128/asym") for x in ("fp32", "int8/g128") for bits in (4, 3, 2, 8))
FOR_THE_CPU += tuple(("fp32", weight) for weight in ("nf4/g64", "mxfp4", "nvfp4"))


def number(description: str, value: int) -> widgets.IntText:
    layout = BESIDE_OTHERS | {"width": f"{max(120, 90 + 7 * len(description))}px"}
    return widgets.IntText(value, description=description, style=STYLE, layout=layout)


def menu(description: str, options: Iterable[Any], **more: Any) -> widgets.Dropdown:
    """No option's value may be None, which ipywidgets takes for no choice, and shows blank."""
    return widgets.Dropdown(options=list(options), description=description, style=STYLE, layout=BESIDE_OTHERS, **more)


def text(description: str, value: str, **more: Any) -> widgets.Text:
    """It changes when it is left, and not with each key."""
    return widgets.Text(
        value, description=description, style=STYLE, **{"layout": WIDE, "continuous_update": False} | more
    )


def flag(description: str, value: bool = False, **more: Any) -> widgets.Checkbox:
    return widgets.Checkbox(value, description=description, indent=False, layout=BESIDE_OTHERS, **more)


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


def show_if(shown: object, *controls: widgets.DOMWidget) -> None:
    for control in controls:
        control.layout.display = None if shown else "none"


def prose(words: str) -> str:
    return f'<div style="line-height: 1.5; opacity: .8">{escape(words)}</div>' if words else ""


def pairs(facts: Mapping[str, str]) -> str:
    """Names beside their words, as HTML."""
    lines = "".join(f"<b>{escape(name)}</b><span>{escape(fact)}</span>" for name, fact in facts.items())
    grid = "display: grid; grid-template-columns: max-content auto; gap: 0 14px; line-height: 1.5"
    return f'<div style="{grid}">{lines}</div>' if facts else ""


def _format_menu(problem: Problem) -> widgets.Dropdown:
    """Its value is x's format and the weight's."""
    given, alike = (problem.x, problem.weight), problem.signature.formats
    mixed = () if alike else (*QUANTIZED, *WEIGHT_ONLY, *FOR_THE_CPU * (not problem.on_gpu))
    choices = dict.fromkeys([*((name, name) for name in alike or DTYPES), *mixed, given])
    return menu(
        "Format",
        [(" × ".join(parse(each).label for each in dict.fromkeys(pair)), pair) for pair in choices],
        value=given,
    )


def _option_control(problem: Problem, name: str) -> widgets.ValueWidget:
    title, value = name.capitalize(), problem.option(name)
    if name in problem.signature.choices:
        shown = [NO if each is None else each for each in (value, *problem.signature.choices[name])]
        return menu(title, shown[1:], value=shown[0])
    return flag(title, value) if isinstance(value, bool) else number(title, value)


def problem_controls(
    explorer: Explorer[Any], problem: Problem, sizes: Mapping[str, str], **more: widgets.ValueWidget
) -> dict[str, Any]:
    """For these sizes under these titles, the formats, `more` of a Problem's fields, and the op's options."""
    controls = {name: number(title, getattr(problem, name)) for name, title in sizes.items()}
    controls |= {"format": _format_menu(problem), **more}
    controls |= {name: _option_control(problem, name) for name in problem.signature.options}
    if problem.op in PRODUCTS:  # their options are the decoder's, and mean little outside one of its problems
        show_if(problem.options, *(controls[name] for name in problem.signature.options))
    return {name: explorer.asks(name, control) for name, control in controls.items()}


def asked_problem(given: Problem, asked: Values, **changes: Any) -> Problem:
    """The output's format follows x's, once that changes."""
    x, weight = asked["format"]
    fields = {name: asked[name] for name in (*given.signature.sizes, "layout") if name in asked}
    options: Any = {name: None if asked[name] == NO else asked[name] for name in given.signature.options}
    return replace(
        given, x=x, weight=weight, out=given.out if x == given.x else "", options=options, **fields | changes
    )
