"""Says in a sentence what most likely limits a trial. It reasons from counts, not from a profiler."""

from typing import TYPE_CHECKING

from .launch import cdiv

if TYPE_CHECKING:
    from .trial import Resources, Trial

# Shares of the roofline at which little is left. Under load, power holds a card well below its highest clock.
NEAR_MEMORY_ROOF = 0.8
NEAR_COMPUTE_ROOF = 0.6
LAUNCH_US = 2.5  # starting and draining one launch
L2_BYTES_PER_SM_CLOCK = 32  # about what L2 sustains when every SM reads
WORTH_NAMING = 0.1
CPU_CALL_US = 5.0


def likely_limit(trial: "Trial") -> str:
    share, time_us, used = trial.roofline_share, trial.time_us, trial.resources
    if time_us is None:
        if trial.method == "interpret":
            return "Right in Triton's interpreter, on the CPU. Nothing was timed."
        return "Compiled only: nothing was run or timed." + (f" {trial.reason}" if trial.reason else "")
    if trial.noisy:
        return f"Too noisy to tell: its rounds differ by ±{(trial.spread or 0) / 2:.0%}. Measure it on an idle machine."
    if trial.problem.op == "function":
        return _spilling(used) or "Unknown: a function's work is not known, so it has no roofline."
    if share is None:
        return "Unknown: there is no roofline for this machine."
    if not trial.machine.arch:
        return _cpu_limit(trial, share, time_us)
    if share > 1:
        return "Faster than the roofline allows: the operands stayed in a cache, so do not trust this time."
    by_memory = trial.memory_floor_us > trial.compute_floor_us
    if by_memory and share >= NEAR_MEMORY_ROOF:
        return f"Memory bandwidth: it moves its operands at {share:.0%} of the card's peak."
    if not by_memory and share >= NEAR_COMPUTE_ROOF:
        return f"Arithmetic: it runs at {share:.0%} of the peak, and power keeps the card below its peak clock."
    if used is None:
        roof = "memory bandwidth" if by_memory else "arithmetic"
        return f"It reaches {share:.0%} of the peak {roof}; its resources are not known."
    if used.spill_bytes:
        return _spilling(used)
    loss, sentence = max(_losses(trial, used, time_us, by_memory))
    if loss >= WORTH_NAMING:
        return sentence
    return (
        f"Latency: at {share:.0%} of the roofline no count stands out, so it probably waits on loads or on its "
        "epilogue. Try more stages or a larger tile."
    )


def _spilling(used: "Resources | None") -> str:
    if not (used and used.spill_bytes):
        return ""
    return f"Registers: each thread spills {used.spill_bytes} bytes to memory. Try a smaller tile or more warps."


def _cpu_limit(trial: "Trial", share: float, time_us: float) -> str:
    """Its ceilings are measured, so a trial can come a little above one."""
    by_memory, config = trial.memory_floor_us > trial.compute_floor_us, trial.config
    reaches = f"it reaches {share:.0%} of the measured {'read bandwidth' if by_memory else 'multiply-add rate'}"
    if share > 1.2:
        return f"Too fast: {reaches}. A cache held the operands, or the machine was busy when that was measured."
    if share >= (NEAR_MEMORY_ROOF if by_memory else NEAR_COMPUTE_ROOF):
        return f"{'Memory bandwidth' if by_memory else 'Arithmetic'}: {reaches}."
    if "tile_m" not in config:
        return f"{reaches.capitalize()}."
    if time_us < 4 * CPU_CALL_US:
        return f"Fixed costs: {reaches}, and starting a call's threads takes a few µs."
    if 0 < config.get("threads", 0) < trial.machine.sms:
        return f"Idle cores: {reaches}, on {config.threads} of {trial.machine.sms} threads."
    if config.get("prefetch") == 0 and 4 * trial.memory_floor_us > time_us:
        return f"Waiting on memory: {reaches}, with no prefetching."
    if config.get("predecode") == 0 and (passes := cdiv(trial.problem.m, config.tile_m)) > 2:
        return f"Decoding: {reaches}, and decodes each weight {passes} times. Try a taller tile, or predecode."
    return f"Instructions: {reaches}. Decoding and loads share the vector units with the multiplications."


def _losses(trial: "Trial", used: "Resources", time_us: float, by_memory: bool) -> list[tuple[float, str]]:
    """Each suspect, with the share of the time that it can account for."""
    machine = trial.machine
    rounds = cdiv(used.tiles, machine.sms)
    idle = 1 - used.tiles / (rounds * machine.sms)
    if rounds == 1:
        too_few = f"Idle SMs: {used.tiles} tiles cannot fill {machine.sms} SMs. Try smaller tiles, or split K."
    else:
        too_few = f"A ragged last wave: {used.tiles} tiles on {machine.sms} SMs leave {idle:.0%} of them idle."
    l2_us = used.loaded_bytes / (L2_BYTES_PER_SM_CLOCK * machine.sms * machine.clock_mhz)
    launches = "one launch" if used.launches == 1 else f"{used.launches} launches, for a repack or split-K's sum"
    return [
        # Half of the SMs can draw the whole bandwidth.
        (2 * idle - 1 if by_memory else idle, too_few),
        (
            0 if by_memory else used.padding,
            f"Padding: {used.padding:.0%} of the multiplications fall outside the matrices. Try a tile that fits.",
        ),
        (
            (min(l2_us, time_us) - trial.floor_us / (NEAR_MEMORY_ROOF if by_memory else NEAR_COMPUTE_ROOF)) / time_us,
            f"L2 traffic: its tiles load {used.loaded_bytes / 1e6:,.0f} MB in all. Larger tiles would load less.",
        ),
        (
            min(1, used.launches * LAUNCH_US / time_us),
            f"Fixed costs: the work takes {trial.floor_us:.1f} µs at best, and the call needs {launches}.",
        ),
    ]
