import gc
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.sampling import mark_spare_cases_slow
from workbench.backends import binary
from workbench.core.machine import machine_of
from workbench.core.signature import SIGNATURES
from workbench.kernels.cpu import cache_model
from workbench.ops import OPS
from workbench.selection import buckets, choice
from workbench.selection.catalog import user_kernels
from workbench.store import trials

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Compiled kernels are keyed by their source, so all tests, and later runs, can share them.
COMPILED = Path(
    os.environ.get("WORKBENCH_TEST_CACHE") or Path(tempfile.gettempdir()) / f"workbench-tests-{os.getuid()}"
)


def pytest_runtest_setup(item):
    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("hopper") and not (has_gpu and machine_of("cuda").arch == 90):
        pytest.skip("needs an sm_90 GPU")


def pytest_configure(config):
    if processes := config.getoption("numprocesses", None):  # each would start a thread for every core
        os.environ.setdefault("OMP_NUM_THREADS", str(max(2, len(os.sched_getaffinity(0)) // processes)))
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a spinning thread holds a core that another needs
    gc.set_threshold(50_000)  # tracing and the interpreter make small objects by the million


@pytest.hookimpl(tryfirst=True)  # before -m chooses
def pytest_collection_modifyitems(items):
    mark_spare_cases_slow(items)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of torch and transformers


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    del os.environ["PYTEST_CURRENT_TEST"]  # an idle worker is replaced when the environment has changed


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test starts with an empty store. Its path stays the same, so that the last test's workers can serve."""
    folder = tmp_path_factory.getbasetemp() / "home"
    if folder.exists():
        folder.chmod(0o700)
        shutil.rmtree(folder)
    folder.mkdir()
    trials._store_at.cache_clear()
    shared = COMPILED / f"compiled-v{binary.CACHE_VERSION}"
    shared.mkdir(parents=True, exist_ok=True)
    (folder / shared.name).symlink_to(shared)
    monkeypatch.setenv("WORKBENCH_HOME", str(folder))
    if torch.cuda.is_available():  # many test processes share the card, and each would keep a worker for every core
        monkeypatch.setenv("WORKBENCH_IDLE_SECONDS", "0")
    user_kernels.clear()
    for name in [name for name, each in SIGNATURES.items() if each.definition]:
        del SIGNATURES[name], OPS[name]
    choice.forget()
    buckets.forget_sizes()
    with patch.dict(os.environ):  # torch.compile sets TRITON_PTXAS_PATH, which is in the key of compiled kernels
        yield folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def two_cpu_tiles(request, monkeypatch):
    """Each tile of each format takes a second to compile. Tests of models share two, and those of kernels try all."""
    if request.path.parent.name == "models" or request.path.name == "test_quantize_command.py":

        def shared(problem, machine, isa):
            return [cache_model._with_blocks(problem, machine, isa, *((6, 2, 1) if problem.m > 2 else (1, 2, 0)))]

        monkeypatch.setattr(cache_model, "_tiles", shared)
    cache_model.space.cache_clear()
