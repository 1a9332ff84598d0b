"""The marked build of a kernel, in which each warp notes the clock wherever its source has a mark.

CUDA's `WB_MARK` and Triton's `wb.mark` leave a comment in the PTX, and this turns those into stores. So a mark needs
no parameter and no variable in the source, and costs two registers: the last mark, and a place in the warp's region.

A region starts with eight words: the SM, the timer and the clock on entry, and a 0; then the place, the timer and the
clock on exit, and a 1. Records fill it from its end, until it is full. Each is the clock and a mark's number, and if
that is flagged, the next mark's. The two around a wait share a record.
"""

import ast
import re
import struct
from typing import NamedTuple

from ..core import CompileError

COMMENT = "// wb.mark "
SETTINGS = "wb_marks"  # a constant of the module, which the host fills
HEADER_BYTES, RECORD_BYTES = 32, 16
FOLLOWED = 2**31
NEAR = 16  # instructions beside a wait, which may count for the phases around it
_WAIT = re.compile(
    r"// begin inline asm(?:(?!inline asm).)*?mbarrier\.try_wait(?P<kind>\.parity\S*) \w+, (?P<barrier>\[.*?]), "
    r"(?P<parity>[%\w]+).*?// end inline asm",
    re.DOTALL,
)

_ENTRY = f"""
.reg .u32 %wb_place, %wb_held, %wb_last;
mov.u32 %wb_last, {FOLLOWED};
{{
.reg .u32 a, b, c, thread, region; .reg .u64 at, base; .reg .pred on;
mov.u32 a, %tid.z; mov.u32 b, %ntid.y; mov.u32 c, %tid.y; mad.lo.u32 a, a, b, c;
mov.u32 b, %ntid.x; mov.u32 c, %tid.x; mad.lo.u32 thread, a, b, c;
mov.u32 a, %ctaid.z; mov.u32 b, %nctaid.y; mov.u32 c, %ctaid.y; mad.lo.u32 a, a, b, c;
mov.u32 b, %nctaid.x; mov.u32 c, %ctaid.x; mad.lo.u32 a, a, b, c;
ld.const.u32 b, [{SETTINGS}+20]; setp.lt.u32 on, a, b;
and.b32 c, thread, 31; setp.eq.and.u32 on, c, 0, on;
ld.const.u32 b, [{SETTINGS}+16]; shr.u32 c, thread, 5; mad.lo.u32 region, a, b, c;
ld.const.u32 b, [{SETTINGS}+8]; mul.lo.u32 region, region, b;
add.u32 a, region, b; sub.u32 a, a, {RECORD_BYTES}; selp.u32 %wb_place, a, 0, on;
ld.const.u64 base, [{SETTINGS}]; cvt.u64.u32 at, region; add.u64 at, at, base;
mov.u32 a, %smid; mov.u32 b, %globaltimer_lo; mov.u32 c, %clock;
@on st.global.v4.u32 [at], {{a, b, c, 0}};
}}"""
# Other lanes' places are 0, and so count as full.
_MARK = f"""{{
.reg .u32 a, b; .reg .u64 at, base; .reg .pred on;
mov.u32 a, %clock;
ld.const.u32 b, [{SETTINGS}+12]; and.b32 b, b, %wb_place; setp.ne.u32 on, b, 0;
ld.const.u64 base, [{SETTINGS}]; cvt.u64.u32 at, %wb_place; add.u64 at, at, base;
@on STORE;
@on sub.u32 %wb_place, %wb_place, {RECORD_BYTES};
}}"""
_EXIT = f"""{{
.reg .u32 a, b; .reg .u64 at, base; .reg .pred on;
ld.const.u32 a, [{SETTINGS}+8]; neg.s32 a, a; and.b32 a, a, %wb_place; setp.ne.u32 on, %wb_place, 0;
ld.const.u64 base, [{SETTINGS}]; cvt.u64.u32 at, a; add.u64 at, at, base;
mov.u32 a, %globaltimer_lo; mov.u32 b, %clock;
@on st.global.v4.u32 [at+16], {{%wb_place, a, b, 1}};
}}"""


class Mark(NamedTuple):
    phase: str
    role: str = ""


def settings(address: int, region_bytes: int, warps: int, blocks: int) -> bytes:
    """`region_bytes` is a power of two. Only the first `blocks` record."""
    return struct.pack("QIIII", address, region_bytes, region_bytes - HEADER_BYTES, warps, blocks)


def _mark(arguments: str) -> Mark:
    try:
        found = ast.literal_eval(f"[{arguments}]")
    except (ValueError, SyntaxError):
        found = []
    if len(found) not in (1, 2) or not all(isinstance(each, str) for each in found) or not found[0]:
        raise CompileError(f"a mark is given ({arguments}); it takes a phase, and perhaps a role, as plain strings")
    return Mark(*found)


def _record(number: int, held: int | None = None) -> str:
    words = f"a, {number}" if held is None else f"%wb_held, {held + FOLLOWED}, a, {number}"
    store = f"st.global.v{2 if held is None else 4}.u32 [at], {{{words}}}"
    return f"{_MARK.replace('STORE', store)}\nmov.u32 %wb_last, {number};"


def _sole_wait(code: str) -> re.Match[str] | None:
    """The wait at an mbarrier, if the code is little more than that, and has no branch of the compiler's."""
    waits, instructions = [*_WAIT.finditer(code)], re.findall(r"^\s*[@a-z].*;", code, re.MULTILINE)
    is_straight = not re.search(r"\$L__BB|\b(ret|exit|brx)\b", code)
    return waits[0] if len(waits) == 1 and len(instructions) <= NEAR and is_straight else None


def _around(wait: re.Match[str], number: int, then: int) -> str:
    """A warp that need not wait, and stays in its phase, notes nothing. So the role that sets the pace pays least."""
    return f"""{{
.reg .pred wb_stays;
setp.eq.u32 wb_stays, %wb_last, {then};
@wb_stays mbarrier.test_wait{wait["kind"]} wb_stays, {wait["barrier"]}, {wait["parity"]};
@wb_stays bra WB_STAYS;
mov.u32 %wb_held, %clock;
{wait[0]}
{_record(then, held=number)}
WB_STAYS:
}}"""


def instrumented(ptx: str, name: str) -> tuple[str, tuple[Mark, ...]]:
    """And its marks, by number."""
    entry = re.search(rf"^(?:\.visible )?\.entry {name}\(.*?^{{", ptx, re.MULTILINE | re.DOTALL)
    assert entry
    following = re.compile(r"^(?:\.\w+ )?\.(?:entry|func)\b", re.MULTILINE).search(ptx, entry.end())
    end = following.start() if following else len(ptx)
    if COMMENT in ptx[: entry.start()] and re.search(r"^\s*call\b", ptx[entry.end() : end], re.MULTILINE):
        raise CompileError("a mark is in a function that is not inlined; move it to the caller")

    first, *rest = re.split(f"{COMMENT}(.*)", ptx[entry.end() : end])
    marks = [*map(_mark, rest[::2])]
    found = [*dict.fromkeys(marks)]
    body, pending = first, [*zip(marks, rest[1::2], strict=True)]
    while pending:
        mark, code = pending.pop(0)
        if pending and mark.phase.startswith("waiting") and (wait := _sole_wait(code)):
            then, later = pending.pop(0)
            body += (
                code[: wait.start()] + _around(wait, found.index(mark), found.index(then)) + code[wait.end() :] + later
            )
        else:
            body += _record(found.index(mark)) + code
    body = re.sub(r"^\s*(@\S+\s+)?(ret|exit);", lambda last: f"{_EXIT}\n{last[0]}", body, flags=re.MULTILINE)
    constant = f".visible .const .align 8 .b8 {SETTINGS}[{len(settings(0, HEADER_BYTES, 0, 0))}];\n"
    return f"{ptx[: entry.start()]}{constant}{entry[0]}{_ENTRY}{body}{ptx[end:]}", tuple(found)
