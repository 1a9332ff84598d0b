"""A Machine: the card or CPU that a kernel is built for or was measured on."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch

from ..formats import parse
from .cards import ARCHITECTURES, Architecture, architecture_of

REGISTERS_PER_SM = 65536


@dataclass(frozen=True)
class Machine:
    name: str
    arch: int  # compute capability as in sm_90; 0 for a CPU
    sms: int  # or the CPU threads that torch may use
    cache_bytes: int = 0  # the last level: L2 on a GPU
    clock_mhz: int = 0  # the highest; 0 if unknown
    bandwidth_gbs: float = 0.0  # of the memory bus; 0 if unknown
    software: str = ""
    # For a CPU only.
    l1_bytes: int = 0  # of data, for each core, like L2
    l2_bytes: int = 0
    extensions: str = ""  # those that kernels choose by
    card_arch: int = 0  # the card's own, where it runs only what an older `arch` would

    @property
    def architecture(self) -> Architecture:
        chip = architecture_of(self.name, self.arch)
        if not self.card_arch:
            return chip
        card = architecture_of(self.name, self.card_arch)
        return card._replace(shared_kib=min(card.shared_kib, chip.shared_kib))

    @property
    def binary_arch(self) -> int:
        return self.card_arch or self.arch

    def as_chip(self, chip: str) -> "Machine":
        """This card, held to an older chip's instructions and shared memory. Its name keeps its trials apart."""
        older = {f"sm_{arch}": arch for arch in ARCHITECTURES if arch < min(self.arch, 90)}
        if chip in ("", f"sm_{self.arch}"):
            return self
        if chip not in older:
            known = ", ".join([*older, f"sm_{self.arch}"])
            raise ValueError(f"WORKBENCH_CHIP is {chip!r}; on {self.name} it must be one of {known}")
        return replace(self, name=f"{self.name} as {chip}", arch=older[chip], card_arch=self.arch)

    @property
    def reserved_shared_bytes(self) -> int:
        """What the driver keeps of each block's shared memory."""
        return 1024 if self.arch >= 80 else 0

    def shared_bytes_per_block(self, blocks_per_sm: int = 1) -> int:
        return self.architecture.shared_kib * 1024 // blocks_per_sm - self.reserved_shared_bytes

    def peak_tflops(self, name: str) -> float:
        """Of this format, at the highest clock, so that no kernel can pass it. 0 if unknown."""
        chip, form = self.architecture, parse(name)
        by_tensor_cores = chip.tensor_flops * (chip.int8_gain if form.is_integer else 16 / max(form.bits, 8))
        rates = {"fp32": chip.fp32_flops, "fp64": chip.fp64_flops}
        per_clock = (rates | {"complex64": rates["fp32"], "complex128": rates["fp64"]}).get(form.name, by_tensor_cores)
        return per_clock * self.sms * self.clock_mhz / 1e6


def chip_machine(chip: str) -> Machine:
    """A stand-in for a card of this architecture, to compile for."""
    known = {f"sm_{arch}": arch for arch in ARCHITECTURES}
    if chip not in known:
        raise ValueError(f"chip is {chip!r}; it must be one of {', '.join(known)}")
    return Machine(chip, known[chip], ARCHITECTURES[known[chip]].typical_sms)


def machine_of(device: str) -> Machine:
    """This computer's CPU, or one of its GPUs."""
    if not device.startswith("cuda"):
        return _cpu(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    if not torch.cuda.is_available():
        raise ValueError(
            f"device is {device!r}, but this machine has no CUDA GPU; use device='cpu', or browse wb.recorded()"
        )
    index = torch.device(device).index
    if index is not None and index >= torch.cuda.device_count():
        raise ValueError(f"device is {device!r}, but this machine has {torch.cuda.device_count()} GPU(s)")
    return _gpu(torch.cuda.current_device() if index is None else index)


def check_device(device: str | torch.device) -> torch.device:
    try:
        found = torch.device(device)
    except (RuntimeError, TypeError):
        found = None
    if found is None or found.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be one device, such as 'cpu' or 'cuda:0'")
    machine_of(str(found))
    return found


def gpus_for(device: str) -> list[str]:
    """The cards that share this device's work, as CUDA_VISIBLE_DEVICES names them. An only card needs no name.

    "cuda" stands for every card of the current one's model.
    """
    if not device.startswith("cuda") or (count := torch.cuda.device_count()) < 2:
        return [""]
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    if (index := torch.device(device).index) is not None:
        return [names[index].strip()]
    return [names[index].strip() for index in range(count) if _gpu(index) == machine_of(device)]


def memory_bytes(device: str) -> int:
    """All that this computer's CPU, or one of its GPUs, has."""
    if device.startswith("cuda"):
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _software() -> str:
    return f"torch {torch.__version__}, triton {version('triton')}"


@cache
def _gpu(index: int) -> Machine:
    card = torch.cuda.get_device_properties(index)
    bandwidth = 2 * card.memory_clock_rate * card.memory_bus_width / 8 / 1e6  # two transfers a clock, given in kHz
    arch = 10 * card.major + card.minor
    facts = card.multi_processor_count, card.L2_cache_size, card.clock_rate // 1000, bandwidth
    return Machine(card.name, arch, *facts, _software()).as_chip(os.environ.get("WORKBENCH_CHIP", ""))


def cache_sizes(folder: Path) -> dict[int, int]:
    """Bytes of data by level, from Linux's description of one core. What it leaves out gets a common size."""
    found = {}
    for index in folder.glob("index*"):
        with suppress(OSError, ValueError):
            level, kind, size = ((index / name).read_text().strip() for name in ("level", "type", "size"))
            if kind != "Instruction" and (kib := int(size.removesuffix("K"))):
                found[int(level)] = 1024 * kib
    return {1: 32 << 10, 2: 512 << 10} | (found or {3: 32 << 20})


@cache
def _cpu(threads: int) -> Machine:
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_core.splitlines())}
    caches = cache_sizes(Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cache"))
    return Machine(
        facts.get("model name") or platform.machine(),
        0,
        threads,
        max(caches.values()),
        software=_software(),
        l1_bytes=caches[1],
        l2_bytes=caches[2],
        extensions=" ".join(flag for flag in facts.get("flags", "").split() if flag.startswith(("avx", "fma"))),
    )
