"""Says what this machine can do."""

from html import escape

from IPython.display import HTML

from ..backends.cpp.compiler import lack
from ..core import Problem
from ..core.kernel import CPU
from ..core.machine import machine_of
from ..kernels.cpu.isa import widest
from ..selection.catalog import catalog
from ..store.recordings import shipped


def machine() -> HTML:
    """This machine's processor, and the kernels that can run on it."""
    here = machine_of(Problem(1, 1, 1).device)
    ours = {name: kernel for name, kernel in catalog().items() if not kernel.peer}
    on_cpu = [name for name, kernel in ours.items() if CPU in kernel.archs]
    running = [name for name, kernel in ours.items() if here.arch in kernel.archs and name not in on_cpu]
    waiting: dict[str, list[str]] = {}
    for name in sorted(ours.keys() - {*running, *on_cpu}):
        waiting.setdefault(ours[name].needs, []).append(name)
    facts = {"Machine": f"{here.name}, {here.sms} threads, no GPU; {here.software}"}
    if here.arch:
        facts["Machine"] = f"{here.name}, sm_{here.arch}, {here.sms} SMs; {here.software}"
        facts["Roofline"] = f"{here.peak_tflops('bf16'):.0f} TFLOP/s in 16 bits, {here.bandwidth_gbs:,.0f} GB/s"
        facts["On the GPU"] = ", ".join(running) or "none of our kernels: wb.matmul and wb.linear use plain PyTorch"
    cpu = machine_of("cpu")
    caches = f"L1 {cpu.l1_bytes >> 10} KiB, L2 {cpu.l2_bytes >> 10} KiB"
    facts["On the CPU"] = lack() or f"{', '.join(on_cpu)}; generated for {widest(cpu).name}, {caches}"
    if waiting:
        facts["Compiles only"] = "; ".join(f"{', '.join(names)} (for {needs})" for needs, names in waiting.items())
    if recorded := shipped("final"):
        shapes = len({trial.problem.key for trial in recorded})
        facts["To browse"] = f"{shapes} shapes, recorded on {recorded[0].machine.name}"
    cell = 'style="text-align: left; padding: 2px 8px"'
    rows = "".join(
        f"<tr><th {cell}>{name.replace(' ', '&nbsp;')}</th><td {cell}>{escape(fact)}</td></tr>"
        for name, fact in facts.items()
    )
    return HTML(f"<table>{rows}</table>")
