"""Made-up trials, for testing what stores and reads them."""

import workbench as wb
from workbench.core import Config, Machine

H100 = Machine("NVIDIA H100 80GB HBM3", 90, 132, 50 * 2**20, 1980, 3352.32, "test")


def made_up(**fields):
    usual = {
        "kernel": "cuda_tiled",
        "fingerprint": "0",
        "problem": wb.Problem(8, 8, 8, device="cuda"),
        "machine": H100,
        "method": "sweep",
        "status": "ok",
        "times_us": (1.0, 2.0, 3.0),
    }
    return wb.Trial(**usual | fields | {"config": Config(fields.get("config", {}))})
