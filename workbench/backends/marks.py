"""The marked build of a kernel, in which each warp notes the clock wherever its source has a mark.

CUDA's `WB_MARK` and Triton's `wb.mark` leave a comment in the PTX, and this turns those into stores. So a mark needs
no parameter and no variable in the source, and costs one register: the warp's place in its own region of a buffer.

A region starts with eight words: the SM, the timer and the clock on entry, and a 0; then the place, the timer and the
clock on exit, and a 1. Records of the clock and the mark's number fill it from its end, until it is full.
"""

import ast
import re
import struct
from typing import NamedTuple

from ..core import CompileError

COMMENT = "// wb.mark "
SETTINGS = "wb_marks"  # a constant of the module, which the host fills
HEADER_BYTES, RECORD_BYTES = 32, 8

_ENTRY = f"""
.reg .u32 %wb_place;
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
@on st.global.v2.u32 [at], {{a, NUMBER}};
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


def instrumented(ptx: str, name: str) -> tuple[str, tuple[Mark, ...]]:
    """And its marks, by number."""
    entry = re.search(rf"^(?:\.visible )?\.entry {name}\(.*?^{{", ptx, re.MULTILINE | re.DOTALL)
    assert entry
    following = re.compile(r"^(?:\.\w+ )?\.(?:entry|func)\b", re.MULTILINE).search(ptx, entry.end())
    end, found = following.start() if following else len(ptx), dict[Mark, int]()
    if COMMENT in ptx[: entry.start()] and re.search(r"^\s*call\b", ptx[entry.end() : end], re.MULTILINE):
        raise CompileError("a mark is in a function that is not inlined; move it to the caller")

    def record(comment: re.Match[str]) -> str:
        return _MARK.replace("NUMBER", str(found.setdefault(_mark(comment[1]), len(found))))

    body = re.sub(f"{COMMENT}(.*)", record, ptx[entry.end() : end])
    body = re.sub(r"^\s*(@\S+\s+)?(ret|exit);", lambda last: f"{_EXIT}\n{last[0]}", body, flags=re.MULTILINE)
    constant = f".visible .const .align 8 .b8 {SETTINGS}[{len(settings(0, HEADER_BYTES, 0, 0))}];\n"
    return f"{ptx[: entry.start()]}{constant}{entry[0]}{_ENTRY}{body}{ptx[end:]}", tuple(found)
