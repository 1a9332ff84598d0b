"""A candidate's launches on its op's usual operands. That needs no device."""

from ..backends import compiler
from ..backends.binary import digest
from ..core import Candidate, CompileError, Launch, Machine, Problem, Refusal
from ..ops import OPS

Launches = list[Launch] | Refusal | CompileError  # or why there are none


def launches_of(problem: Problem, candidate: Candidate, machine: Machine) -> list[Launch]:
    return candidate.kernel.launches(problem, OPS[problem.op].inputs(problem, machine, "meta"), candidate.config)


def describe(problem: Problem, candidate: Candidate, machine: Machine) -> tuple[str, Launches]:
    """The fingerprint, and the launches."""
    try:
        launches = launches_of(problem, candidate, machine)
        found, version = compiler.fingerprint(launches, machine), problem.signature.version
        return digest(found, version)[:16] if version else found, launches
    except (Refusal, CompileError) as error:
        return digest(str(error))[:16], error.with_traceback(None)
