"""Says what this machine can do."""

from html import escape

import ipywidgets as widgets

from ..core import Problem
from ..core.machine import machine_of
from ..measure.catalog import catalog
from ..measure.recordings import shipped


def machine() -> widgets.HTML:
    """This machine's processor, and the kernels that can run on it."""
    here = machine_of(Problem(1, 1, 1).device)
    running = [name for name, kernel in catalog().items() if here.arch in kernel.archs and not kernel.peer]
    waiting = [
        f"{name} needs {kernel.needs}" for name, kernel in catalog().items() if not kernel.peer and name not in running
    ]
    facts = {"Machine": f"{here.name}, {here.sms} cores, no GPU; {here.software}"}
    if here.arch:
        facts["Machine"] = f"{here.name}, sm_{here.arch}, {here.sms} SMs; {here.software}"
        facts["Roofline"] = f"{here.peak_tflops('bf16'):.0f} TFLOP/s in 16 bits, {here.bandwidth_gbs:,.0f} GB/s"
    facts["Runs here"] = ", ".join(running) or "none of our kernels: wb.matmul and wb.linear use plain PyTorch"
    if waiting:
        facts["Compiles only"] = "; ".join(waiting)
    if recorded := shipped("final"):
        shapes = len({trial.problem.key for trial in recorded})
        facts["To browse"] = f"{shapes} shapes, recorded on {recorded[0].machine.name}"
    rows = "".join(f"<b>{name}</b><span>{escape(fact)}</span>" for name, fact in facts.items())
    grid = "display: grid; grid-template-columns: max-content auto; gap: 0 14px; line-height: 1.5"
    return widgets.HTML(f'<div style="{grid}">{rows}</div>')
