"""A real Ray cluster of three nodes, on loopback."""

import os
import sys
import threading
import time
from importlib.util import find_spec

import psutil
import pytest

import workbench as wb
from tests.support.cells import Notebook
from workbench.store.trials import user_store
from workbench.tuning import search

PROBLEM = wb.Problem(4, 2048, 4096, "fp32", "int4/g128", device="cpu")
NAME_THE_CPU = "tests.support.ray_node.name_the_cpu"
FAULTY = """
def multiply(x, weight, out, mode):
    if mode == 1:
        ctypes.string_at(0)
    torch.mm(x, weight.T, out=out)

@wb.kernel("linear", wb.Space(mode=[1, 0]))
def mine(problem, args, config):
    return wb.Launch(multiply, (), (args.x, args.weight, args.out, config.mode))
"""


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    if not find_spec("ray"):
        pytest.skip("needs Ray")
    folder = tmp_path_factory.mktemp("ray")
    # Without this file Ray asks the clouds' metadata servers where it runs, even with its reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or it would report that reporting is off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # loopback only, on any system
    }
    for name, value in (quiet | {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}).items():
        monkeypatch.setenv(name, value)
    import ray
    from ray.cluster_utils import Cluster

    assert ray.util.get_node_ip_address() == "127.0.0.1"
    started = Cluster()
    try:
        for model in ("old", "new", "new"):
            monkeypatch.setenv("MODEL", model)
            started.add_node(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20)
        monkeypatch.delenv("MODEL")
        yield started
    finally:
        ray.shutdown()
        started.shutdown()


def actors():
    processes = psutil.Process().children(recursive=True)
    return [each for each in processes if each.status() != "zombie" and each.name().startswith("ray::_Host")]


@pytest.mark.slow
def test_models_are_kept_apart_and_a_killed_workers_trials_are_done_again(cluster, monkeypatch):
    import ray

    def kill_the_new_ones_midway():
        while not user_store().trials("new", "sweep", PROBLEM):
            time.sleep(0.02)
        killed.extend(each for each in actors() if each.environ()["MODEL"] == "new")
        for each in killed:
            each.kill()

    ray.init(cluster.address, runtime_env={"worker_process_setup_hook": NAME_THE_CPU})
    whole, killed = search.by_estimate, []
    monkeypatch.setattr(search, "by_estimate", lambda *args: whole(*args)[:5])
    threading.Thread(target=kill_the_new_ones_midway, daemon=True).start()
    results = wb.tune(PROBLEM, address=cluster.address)
    assert len(killed) == 2
    assert ray.is_initialized()
    table = results.gains()
    assert sorted(table.machine) == ["new", "old"]
    assert (table.after_us <= table.before_us).all()
    for model in ("old", "new"):
        stored = user_store().trials(model, "sweep", PROBLEM)
        assert [(trial.kernel, trial.status) for trial in stored] == [("cpu_generated", "ok")] * 5
        assert len({trial.config for trial in stored}) == 5

    ray.shutdown()
    for node in cluster.worker_nodes.copy():
        cluster.remove_node(node)
    dense = wb.Problem(1, 2048, 4096, "fp32", device="cpu")
    results = wb.sweep(dense, Notebook().run(FAULTY)["mine"], address=cluster.address)
    assert [(trial.config.mode, trial.status) for trial in results] == [(0, "ok"), (1, "crashed")]
    assert not ray.is_initialized()
    with pytest.raises(ValueError, match="no node of the cluster has one free"):
        wb.compare(wb.Problem(1, 1, 1, device="cuda"), address=cluster.address)
    assert not actors()


@pytest.mark.parametrize("address", ["local", "", 6379])
def test_it_never_starts_a_cluster(address):
    with pytest.raises(ValueError, match="must name a running Ray cluster"):
        wb.sweep(PROBLEM, address=address)


def test_without_ray_the_install_command_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "workbench.tuning.cluster", raising=False)
    with pytest.raises(ImportError, match="pip install ray"):
        wb.sweep(PROBLEM, address="auto")
