"""The host's side of shell.cuh: a launch from a scheduler's counts, a loader and an epilogue."""

from pathlib import Path

import torch

from workbench.core import CudaFunction, Launch, Machine, TensorMap, Tiling, cdiv

from ..operands import HEADERS, batch_steps, grid
from ..tiles.parts import STATIC, Geometry, Part, parameters
from .block import Block


def steps(view: torch.Tensor) -> dict[str, int]:
    """A `BatchSteps`."""
    return dict(zip(("outer", "inner"), batch_steps(view), strict=True))


def operand_map(view: torch.Tensor, k_major: bool, extent: int, depth: int, sharers: int) -> tuple[TensorMap, int]:
    """The map, and the bytes that it brings into a stage."""
    width = view.element_size()
    if not k_major:
        return TensorMap(view, (1, 1, depth // sharers, 64), swizzle=128), cdiv(extent, 64) * 128 * depth
    if sharers == 1:
        # TMA is slow to fill missing rows with zeros. Stale rows will do: they reach only outputs never stored.
        extent = min(extent, view.shape[-2])
    return TensorMap(view, (1, 1, extent // sharers, 128 // width), swizzle=128), extent * width * depth


def shell_launch(
    source: Path,
    name: str,
    geometry: Geometry,
    block: Block,
    loader: Part,
    epilogue: Part,
    *,
    shape: tuple[int, ...],
    units: tuple[int, int],
    splits: int = 1,
    scheduler: Part = STATIC,
    include: tuple[Path, ...] = (),
    machine: Machine,
    tiling: Tiling,
) -> Launch:
    params, macros = parameters(geometry, loader, epilogue, scheduler, shape, units, splits)
    count, cluster = params["schedule"]["units"], geometry.cluster_rows * geometry.cluster_cols * geometry.cluster_k
    grid(2 * count * cluster)  # the kernel counts units in 32 bits, one stride past the last
    # A cluster that splits K reuses its stages for the sum, so it cannot run on into a next unit.
    persistent = geometry.cluster_k == 1
    clusters = min(count, max(1, machine.sms * block.per_sm // cluster)) if persistent else count
    return Launch(
        CudaFunction(source, name, HEADERS + include, loader.generated),
        (clusters * cluster,),
        (params,),
        macros | {knob.upper(): value for knob, value in block._asdict().items()} | {"THREADS": block.threads},
        threads=block.threads,
        shared_bytes=block.shared_bytes,
        overlap=True,
        persistent_cluster=cluster if persistent else 0,
        tiling=tiling,
    )
