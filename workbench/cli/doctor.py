"""`workbench doctor`: tries each part that this machine should be able to run."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch

from ..backends.cpp.compiler import lack
from ..benchmarks.sheets import Column, Sheet
from ..core import Problem
from ..core.machine import machine_of
from ..selection.choice import current_choice
from ..store.trials import user_store
from ..tuning import resources
from ..tuning.session import Session

Finding = tuple[str, str]  # "ok", "absent" or "failed", and the details

EXTRAS = {
    "Notebooks": (
        ("jupyterlab", "ipywidgets", "plotly", "anywidget"),
        "pip install jupyterlab ipywidgets plotly anywidget",
    ),
    "Saving checkpoints": (("compressed_tensors",), "pip install compressed-tensors"),
    "Clusters": (("ray",), "pip install ray"),
    "ONNX Runtime, a CPU peer": (("onnx", "onnxruntime"), "pip install onnx onnxruntime"),
    "Humming, a GPU peer": (("humming",), "pip install humming-kernels"),
}


def _product(problem: Problem) -> Finding:
    """In a worker, so that a broken driver or kernel is reported, not suffered."""
    machine = machine_of(problem.device)
    candidate = current_choice(problem, machine)
    trial = Session(fresh=True).finish(lambda session: session.check(problem, candidate))
    if not trial.ok:
        return "failed", f"{trial.kernel} on {machine.name}: {trial.status}: {trial.reason}"
    return "ok" if trial.ours else "absent", f"{trial.kernel} multiplies rightly on {machine.name}"


def _gpu() -> Finding:
    if not torch.cuda.is_available():
        return "absent", "torch finds no CUDA GPU; our kernels need an NVIDIA card and a CUDA 13 driver"
    return _product(Problem(256, 1024, 1024, "fp16"))


def _cpu() -> Finding:
    return ("absent", lack()) if lack() else _product(Problem(1, 2048, 4096, "fp32", "int4/g128", device="cpu"))


def _compilers() -> Finding:
    for kernel in ("cuda_tiled", "triton_portable"):
        resources(Problem(64, 64, 64), kernel)
    return "ok", "NVRTC and Triton compile for sm_90"


def _store() -> Finding:
    store = user_store()
    return ("failed", f"{store.path}: {trouble}") if (trouble := store.trouble()) else ("ok", str(store.path))


def _findings() -> Iterator[tuple[str, Finding]]:
    for part, check in {"Store": _store, "GPU compilers": _compilers, "GPU kernels": _gpu, "CPU kernels": _cpu}.items():
        try:
            yield part, check()
        except Exception as error:  # whatever it is, it is the finding
            yield part, ("failed", f"{type(error).__name__}: {error}")
    for part, (modules, command) in EXTRAS.items():
        yield part, ("ok", "") if all(map(find_spec, modules)) else ("absent", command)


def doctor_sheet() -> Sheet:
    rows = [{"part": part, "status": status, "details": details} for part, (status, details) in _findings()]
    columns = [Column(key, key.capitalize()) for key in rows[0]]
    return Sheet("What works here", columns, rows, all(row["status"] != "failed" for row in rows))
