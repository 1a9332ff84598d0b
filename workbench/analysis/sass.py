"""Finds the loops in a kernel's SASS, and counts what they do."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import networkx as nx

TENSOR, FLOATS, GLOBAL_LOADS, SPILLS, OTHER = "tensor cores", "float arithmetic", "global loads", "spills", "other"
KINDS = {
    TENSOR: r"[HQIB]GMMA|[HQIODB]MMA|UTC\wMMA",
    FLOATS: r"[FD](FMA|ADD|MUL)|H(FMA|ADD|MUL)2|MUFU",
    GLOBAL_LOADS: r"LDG|LD|LDGSTS|UTMALDG|UBLKCP",
    "shared loads": r"LDS|LDSM",
    "stores": r"STG|ST|STS|STSM|UTMASTG|ATOMG?|REDG?",
    "barriers": r"BAR|SYNCS|WARPGROUP|DEPBAR|MEMBAR|UCGABAR_\w+",
    SPILLS: r"LDL|STL",
}
BY_TMA = "UTMALDG", "UBLKCP"
SIZED = r"LDG|LD|LDGSTS|LDS|STG|ST|STS|LDL|STL"


class Instruction(NamedTuple):
    place: int  # among the lines
    opcode: str  # with its modifiers
    target: str  # the label that it may jump to
    falls_through: bool

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def kind(self) -> str:
        return next((kind for kind, names in KINDS.items() if re.fullmatch(names, self.name)), OTHER)

    @property
    def label(self) -> str:
        """With what matters of it: a product's shape, or the bytes that each thread moves."""
        if re.fullmatch(SIZED, self.name):
            bits = re.search(r"\.[US]?(8|16|64|128|256)(\.|$)", self.opcode)
            return f"{self.name} of {int(bits[1]) // 8 if bits else 4} B"
        return (
            self.name
            if self.kind in (FLOATS, OTHER)
            else ".".join(self.opcode.split(".")[: 4 if self.name == "LDSM" else 2])
        )


class Loop(NamedTuple):
    title: str
    body: list[Instruction]

    def counts(self) -> Counter[tuple[str, str]]:
        """By kind and label, for one turn."""
        return Counter((each.kind, each.label) for each in self.body)

    def count(self, kind: str) -> int:
        return sum(each.kind == kind for each in self.body)

    @property
    def uses_tma(self) -> bool:
        return any(each.name in BY_TMA for each in self.body)


def _flow(lines: Sequence[str]) -> "nx.DiGraph[Instruction]":
    found: list[Instruction] = []
    labels = {}
    for place, line in enumerate(lines):
        if parts := re.match(r"\s*/\*\w+\*/ (@\S+ )?(\S+)(.*)", line):
            predicate, opcode, operands = parts.groups()
            if predicate == "@!PT ":  # it never runs
                continue
            # BRA.U.ANY repeats an instruction for each thread that has its own operands. That is no loop of the source.
            target = re.search(r"`\((.*)\)", operands) if opcode.startswith("BRA") and opcode != "BRA.U.ANY" else None
            leaves = opcode.startswith(("EXIT", "RET")) or (opcode.startswith("BRA") and "," not in operands)
            found.append(Instruction(place, opcode, target[1] if target else "", bool(predicate) or not leaves))
        else:
            labels[line.removesuffix(":")] = len(found)
    graph: nx.DiGraph[Instruction] = nx.DiGraph()
    graph.add_nodes_from(found)
    for each, following in pairwise(found):
        graph.add_edges_from([(each, following)] if each.falls_through else [])
        graph.add_edges_from([(each, found[labels[each.target]])] if each.target else [])
    return graph


def _innermost(graph: "nx.DiGraph[Instruction]", kind: str) -> Iterator[list[Instruction]]:
    """The loops that have this kind of instruction, and no loop within that has. A wait is a loop too, out of line."""
    for cycle in nx.strongly_connected_components(graph):
        if len(body := sorted(cycle)) > 1 and any(each.kind == kind for each in body):
            yield from [*_innermost(nx.DiGraph(graph.subgraph(body[1:])), kind)] or [body]


def loops_of(lines: Sequence[str]) -> list[Loop]:
    """The main loop; the one that loads for it, if other warps do that; and the whole kernel."""
    graph = _flow(lines)

    def ranked(title: str, kind: str) -> list[Loop]:
        found = [Loop(title, body) for body in _innermost(graph, kind)]
        return sorted(found, key=lambda loop: (-loop.count(kind), -len(loop.body)))

    loops = next(filter(None, (ranked("main loop", kind) for kind in (TENSOR, FLOATS, GLOBAL_LOADS))), [])[:1]
    if loops and not loops[0].uses_tma:
        loops += [each for each in ranked("loading loop", GLOBAL_LOADS) if each.uses_tma][:1]
    return [*loops, Loop("whole kernel", [each for each in graph if each.name != "NOP"])]
