"""The instruction sets. Each says only what the compiler's generic vector operators cannot."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from workbench.core import CppFunction, Machine

from .sources import constants, header


@dataclass(frozen=True, eq=False)
class Isa:
    name: str
    vector_bits: int
    registers: int
    needs: tuple[str, ...]  # as /proc/cpuinfo names them
    ops_per_clock: int  # for the cost model
    expressions: dict[str, str]  # the bodies of the functions in SIGNATURES

    @property
    def lanes(self) -> int:
        return self.vector_bits // 32

    @property
    def has_byte_dot(self) -> bool:
        return "dot_quads" in self.expressions

    @property
    def flags(self) -> tuple[str, ...]:
        if not self.needs:
            return ()
        extensions = (f"-m{name.replace('_', '')}" for name in self.needs)
        return *extensions, "-mtune=native", f"-mprefer-vector-width={self.vector_bits}"


SIGNATURES = {
    "multiply_add": "Floats multiply_add(Floats a, Floats b, Floats c)",
    "dot_quads": "Ints dot_quads(Ints sums, Ints a, Ints b)",  # adds each lane's four products of u8 and s8
    "dot_pairs": "Shorts dot_pairs(Ints a, Ints b)",  # the same in twos, into 16 bits, where they must fit
    "add_pairs": "Ints add_pairs(Shorts a, short factor)",
    "move_byte": "Ints move_byte(Ints a, int from, int to)",  # within each lane; the rest become 0
    "gather": "Ints gather(const char* row, i64 step)",  # 16 bytes from each of as many rows as fit
    "low_words": "Ints low_words(Ints a, Ints b)",  # these four interleave within each 16 bytes
    "high_words": "Ints high_words(Ints a, Ints b)",
    "low_pairs": "Ints low_pairs(Ints a, Ints b)",
    "high_pairs": "Ints high_pairs(Ints a, Ints b)",
}


def _x86(bits: int, gather: str) -> dict[str, str]:
    mm, whole = f"_mm{bits}", f"(__m{bits}i)"
    lane_starts = ", ".join(str(4 * lane % 16) for lane in range(bits // 32))
    selector = f"(Words){{{lane_starts}}} + from << 8 * to | 0x80808080 & ~(0xffu << 8 * to)"
    return {
        "multiply_add": f"{mm}_fmadd_ps(a, b, c)",
        "move_byte": f"{mm}_shuffle_epi8({whole}a, {whole}({selector}))",
        "gather": gather,
        **{
            f"{half}_{name}": f"{mm}_unpack{half[:2]}_epi{width}({whole}a, {whole}b)"
            for name, width in (("words", 32), ("pairs", 64))
            for half in ("low", "high")
        },
    }


def _piece(index: int) -> str:
    return f"_mm_loadu_si128((const __m128i*)(row + {index} * step))"  # GCC 15 would split a memcpy in two


def _two_pieces(first: int) -> str:
    return f"_mm256_inserti128_si256(_mm256_castsi128_si256({_piece(first)}), {_piece(first + 1)}, 1)"


def _byte_pairs(bits: int) -> dict[str, str]:
    mm, whole = f"_mm{bits}", f"(__m{bits}i)"
    return {
        "dot_pairs": f"{mm}_maddubs_epi16({whole}a, {whole}b)",
        "add_pairs": f"{mm}_madd_epi16({whole}a, {mm}_set1_epi16(factor))",
    }


_X86_512 = _x86(512, f"_mm512_inserti64x4(_mm512_castsi256_si512({_two_pieces(0)}), {_two_pieces(2)}, 1)")
AVX512 = Isa(
    "AVX-512",
    vector_bits=512,
    registers=32,
    needs=("avx512f", "avx512bw", "avx512vl", "fma"),
    ops_per_clock=2,
    expressions=_X86_512 | _byte_pairs(512),
)
VNNI = replace(
    AVX512,
    name="AVX-512 with VNNI",
    needs=(*AVX512.needs, "avx512_vnni"),
    expressions=_X86_512 | {"dot_quads": "_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b)"},
)
AVX2 = Isa(
    "AVX2",
    vector_bits=256,
    registers=16,
    needs=("avx2", "fma"),
    ops_per_clock=3,
    expressions=_x86(256, _two_pieces(0)) | _byte_pairs(256),
)
PORTABLE = Isa(
    "any processor",
    vector_bits=128,
    registers=16,
    needs=(),
    ops_per_clock=2,
    expressions={
        "multiply_add": "a * b + c",
        "dot_pairs": "((Shorts)a & 255) * ((Shorts)((Words)b << 8) >> 8) + ((Shorts)a >> 8 & 255) * ((Shorts)b >> 8)",
        "add_pairs": "(((Ints)((Words)a << 16) >> 16) + ((Ints)a >> 16)) * factor",
        "move_byte": "((Words)a >> 8 * from & 255) << 8 * to",
        "gather": "load<Ints>(row)",
        "low_words": "(Ints){a[0], b[0], a[1], b[1]}",
        "high_words": "(Ints){a[2], b[2], a[3], b[3]}",
        "low_pairs": "(Ints){a[0], a[1], b[0], b[1]}",
        "high_pairs": "(Ints){a[2], a[3], b[2], b[3]}",
    },
)


def supported(machine: Machine) -> dict[int, Isa]:
    """By vector bits, the widest first. VNNI takes the place of plain AVX-512."""
    present = set(machine.extensions.split())
    return {isa.vector_bits: isa for isa in (AVX512, VNNI, AVX2, PORTABLE) if present.issuperset(isa.needs)}


def widest(machine: Machine) -> Isa:
    return next(iter(supported(machine).values()))


def prelude(isa: Isa) -> str:
    """The vector types, and this instruction set's functions on them."""
    types = {"Floats": "float", "Ints": "int", "Words": "u32", "Shorts": "short", "Bytes": "u8"}
    lines = [f"// Vectors for {isa.name}.", *[header("intrinsics.h")] * bool(isa.needs)]
    lines.append(f"constexpr int LANES = {isa.lanes};")
    lines += [f"typedef {lane} {name} __attribute__((vector_size(4 * LANES)));" for name, lane in types.items()]
    lines.append(f"constexpr Ints LANE_INDICES = {{{', '.join(map(str, range(isa.lanes)))}}};")
    lines.append(f"#define BYTE_DOT {int(isa.has_byte_dot)}")
    for name, body in isa.expressions.items():
        lines.append(f"INLINE {SIGNATURES[name]} {{ return ({SIGNATURES[name].split()[0]})({body}); }}")
    return "\n".join([*lines, "", header("vectors.h")])


def vector_function(
    name: str, isa: Isa, numbers: Mapping[str, int], types: Mapping[str, int], *headers: str
) -> CppFunction:
    """From headers that use this instruction set's vectors, and these constants."""
    parts = header("numbers.h"), prelude(isa), constants(numbers, types), *map(header, headers)
    return CppFunction(name, "\n".join(parts), isa.flags, joins_team=True)
