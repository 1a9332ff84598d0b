"""The peer of an op that wb.op defined: the one that it names, or else its reference, with nothing copied."""

from collections.abc import Callable
from typing import Any, cast

from workbench.core import Config, Launch, Machine, Problem, kernel
from workbench.formats import ELEMENTS
from workbench.ops import OPS
from workbench.ops.definition import DefinedOp


def _op(problem: Problem) -> DefinedOp:
    return cast(DefinedOp, OPS[problem.op])


def _declines(problem: Problem, machine: Machine) -> str:
    return "" if isinstance(_op(problem), DefinedOp) else "op_peer is for the ops that wb.op defines"


def _bare(problem: Problem, args: Any) -> Callable[[], object]:
    return (op := _op(problem)).bound(op.peer or op.reference, problem, args)


def _into_outputs(problem: Problem, args: Any) -> None:
    _op(problem).by_definition(problem, args, _op(problem).peer)


@kernel(
    OPS.keys(),
    formats=tuple(ELEMENTS),
    priority=-10,
    peer=True,
    declines=_declines,
    bare=_bare,
    waits=lambda problem: _op(problem).peer_waits,
)
def op_peer(problem: Problem, args: Any, config: Config) -> list[Launch]:
    return [Launch(_into_outputs, (), (problem, args))]
