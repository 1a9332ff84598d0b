"""Writes a product's C++: the register tiles as straight-line vector code, inside the fixed loops of product.h.

A vector's lanes are rows of the weight. A unit is 32 terms of K. It decodes into eight quads: vectors with four
consecutive codes in each lane, one to a byte, which is what the integer dot products take.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from workbench.core import cdiv
from workbench.formats.packing import UNIT, fields

from .isa import Isa, prelude
from .sources import header

QUADS = UNIT // 4
LATENCY_CHAINS = 4  # independent sums that keep a multiplier busy while the others decode


class Design(NamedTuple):
    """All that is compiled in."""

    bits: int
    asym: bool
    weight_group: int  # 0 for a whole row
    weight_block_rows: int
    x_group: int
    segment: int  # terms over which no scale changes, or two `spans` of them
    spans: int
    levels: str  # the table's declaration, if codes are looked up
    integer: bool  # x is int8
    whole_sums: bool  # they stay in int32 for all of K
    rows: int
    vectors: int
    unroll: int
    predecode: bool
    prefetch: int


def _block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head} {{".strip(), *(f"  {line}" for line in body), "}"]


def _every_byte(value: int) -> str:
    return f"{value * 0x01010101:#010x}"


class Writer:
    def __init__(self, isa: Isa, design: Design) -> None:
        self.isa, self.d = isa, design
        self.cols, self.across = design.vectors * isa.lanes, range(design.vectors)
        # Without VNNI, products add in 16 bits. A whole byte would saturate them, so it goes in as two nibbles.
        self.limbs = 2 if design.integer and design.bits == 8 and not isa.has_byte_dot else 1
        # A signed byte moved to the top of its lane converts to a float as it is, only 2²⁴ too large.
        self.lifted = not (design.integer or design.predecode or design.levels) and not (
            design.bits == 8 and design.asym
        )
        # Transposing and multiplying each prefetch for about the share of the time that they take, in columns.
        self.fetched_in_staging = (
            self.cols // (2 if design.integer else 4) if design.prefetch and design.rows <= 2 else 0
        )
        # For each unit. A decoded block has several tiles to share them, and a float one has no loop over units.
        lines = cdiv(4 * design.bits * (self.cols - self.fetched_in_staging), 64 << design.predecode)
        whole = QUADS if design.predecode and not design.integer else 1
        self.hints = cdiv(lines, whole) * whole if design.prefetch else 0
        self.decoded_per_unit = design.predecode * (QUADS * self.limbs if design.integer else UNIT)

    def _at(self, line: int, vector: int) -> int:
        return line * self.cols + vector * self.isa.lanes

    def _word(self, line: int, vector: int) -> str:
        return f"load<Words>(words + {self._at(line, vector)})"

    def _quad(self, quad: int, vector: int, raised: int = 0) -> str:
        """Unsigned codes, `raised` bits up in their bytes."""
        if self.d.bits == 8:
            return self._word(quad, vector) + (" ^ 0x80808080" if not self.d.asym else "")
        return " | ".join(
            f"({self._word(word, vector)} >> {start - place - raised} & {_every_byte(2**width - 1 << place + raised)})"
            for word, start, width, place in fields(self.d.bits)[quad]
        )

    def _limb(self, quad: int, limb: int, vector: int) -> str:
        if self.limbs == 1:
            return self._quad(quad, vector)
        return f"({self._quad(quad, vector)}) >> {4 * limb} & 0x0f0f0f0f"

    def _zeros(self) -> list[str]:
        if self.d.levels:
            return []
        middle = f"splat<Words>({2 ** (self.d.bits - 1)}u)"
        spread = " * 0x01010101" if self.lifted else ""
        each = [f"load<Words>(b.zeros + s * COLS + {self._at(0, v)})" if self.d.asym else middle for v in self.across]
        return [f"Ints zero{v} = (Ints)({zero}{spread});" for v, zero in enumerate(each)]

    def _scales(self, span: int = 0) -> list[str]:
        return [
            f"Floats scale{v} = load<Floats>(b.scales + s * SPANS * COLS + {self._at(span, v)});" for v in self.across
        ]

    def _table_quad(self, quad: int) -> list[str]:
        [(word, start, *_), *more] = fields(self.d.bits)[quad]
        codes = [self._quad(quad, v) if more else f"{self._word(word, v)} >> {start}" for v in self.across]
        scales = self._scales(quad * self.d.spans // QUADS) if self.d.spans > 1 else []
        return [f"Terms quad{v} = look_up({each});" for v, each in enumerate(codes)] + scales

    def _float_quad(self, quad: int) -> list[str]:
        if self.d.levels:
            return self._table_quad(quad)
        if not self.lifted:
            return [f"Ints quad{v} = (Ints)({self._quad(quad, v)});" for v in self.across]
        if self.d.bits == 8:
            return [f"Ints quad{v} = (Ints){self._word(quad, v)};" for v in self.across]
        return [f"Ints quad{v} = (Ints)((Bytes)({self._quad(quad, v)}) - (Bytes)zero{v});" for v in self.across]

    def _float_term(self, byte: int, vector: int) -> str:
        """code - zero, or the table's value, exactly."""
        if self.d.levels:
            return f"quad{vector}.of_byte[{byte}]"
        if not self.lifted:
            return f"as_floats(move_byte(quad{vector}, {byte}, 0) - zero{vector})"
        top = {0: f"(Ints)((Words)quad{vector} << 24)", 3: f"quad{vector} & -0x1000000"}
        return f"as_floats({top.get(byte, f'move_byte(quad{vector}, {byte}, 3)')})"

    def _prefetches(self, quad: int) -> list[str]:
        """This quad's share of a unit's. They are spaced out, since a burst stalls."""
        count = self.hints * (quad + 1) // QUADS - self.hints * quad // QUADS
        return ["ahead.fetch(b.fetch_step);"] * count

    def _loop(self, terms: int, lines: int, body: list[str]) -> list[str]:
        """Over one segment, in steps that each take this many terms, and lines of `words`."""
        head = f"for (int k = 0; k < SEGMENT; k += {terms}, words += {lines} * COLS)"
        return [f"#pragma GCC unroll {self.d.unroll}", *_block(head, body)]

    def _function(self, head: str, segment: list[str], before: Iterable[str] = (), after: Iterable[str] = ()) -> str:
        start = ["const u32* words = b.words;", "Ahead ahead = fetching;", "const Term* x = b.x;", *before]
        segments = _block("for (i64 s = 0; s < b.segments; ++s, x += b.x_rows * SEGMENT)", segment)
        # By value, so that no store to the sums can be taken to change it.
        return "\n".join(
            _block(
                f"static __attribute__((noinline)) void {head}", [*start, *segments, *after, "fetching.at = ahead.at;"]
            )
        )

    def decoder(self) -> str:
        """Decodes a block once, for all rows of x."""
        if not self.d.predecode:
            return "static void decode(const Block&, u32*, Ahead&) {}"
        unit = []
        for quad in range(QUADS):
            if self.d.integer:
                places = product(range(self.limbs), self.across)
                unit += [f"store(to + {self._at(i * QUADS + quad, v)}, {self._limb(quad, i, v)});" for i, v in places]
            else:
                places = product(range(4), self.across)
                stores = [
                    f"store(to + {self._at(4 * quad + i, v)}, {self._float_term(i, v)} * scale{v});" for i, v in places
                ]
                unit += _block("", self._float_quad(quad) + stores)
        loop = self._loop(UNIT, self.d.bits, [*unit, "to += DECODED_PER_UNIT * COLS;"])[1:]
        constants = [] if self.d.integer else self._zeros() + self._scales()
        return self._function("decode(Block b, u32* to, Ahead& fetching)", [*constants, "#pragma GCC unroll 1", *loop])

    def _sum(self, row: int, vector: int) -> str:
        return f"b.sums + {row} * b.sums_step + {self._at(0, vector)}"

    def _multiply_add(self, rows: int, term: int, weights: list[str], chain: int = 0) -> list[str]:
        lines = [f"Floats w{v} = {weight};" for v, weight in enumerate(weights)]
        for r in range(rows):
            lines.append(f"Floats x{r} = splat<Floats>(x[{r * self.d.segment + term} + k]);")
            lines += [f"sum{r}_{v}_{chain} = multiply_add(w{v}, x{r}, sum{r}_{v}_{chain});" for v in self.across]
        return _block("", lines)

    def _float_tile(self, rows: int) -> str:
        head, cells = f"tile_{rows}(Block b, Ahead& fetching)", list(product(range(rows), self.across))
        chains = range(max(1, LATENCY_CHAINS // len(cells)))
        cleared = ["Floats " + ", ".join(f"sum{r}_{v}_{c} = {{}}" for r, v in cells for c in chains) + ";"]
        totals = {(r, v): " + ".join(f"sum{r}_{v}_{c}" for c in chains) for r, v in cells}
        step: list[str] = []
        if self.d.predecode:
            step += self._prefetches(0)
            for term in range(4):
                weights = [f"load<Floats>(words + {self._at(term, v)})" for v in self.across]
                step += self._multiply_add(rows, term, weights, term % len(chains))
            kept = [f"add_to({self._sum(*cell)}, {total});" for cell, total in totals.items()]
            return self._function(head, self._loop(4, 4, step), cleared, kept)
        # A scale that changes within a unit cannot wait for the sums.
        early, late = (" * scale{}", "") if self.d.spans > 1 else ("", " * scale{}")
        for quad in range(QUADS):
            terms = self._prefetches(quad) + self._float_quad(quad)
            for i in range(4):
                weights = [self._float_term(i, v) + early.format(v) for v in self.across]
                terms += self._multiply_add(rows, 4 * quad + i, weights, i % len(chains))
            step += _block("", terms)
        kept = [f"add_to({self._sum(r, v)}, ({total}){late.format(v)});" for (r, v), total in totals.items()]
        loop = self._loop(UNIT, self.d.bits, step)
        return self._function(head, [*self._zeros(), *cleared, *loop, *self._scales(), *kept])

    def _unshifted(self, rows: int, quad: int) -> int:
        """The bits by which a quad's codes may stay raised. That saves a shift, and gives each height its own sum."""
        [first, *more] = fields(self.d.bits)[quad]
        few_sums = self.isa.has_byte_dot and not self.d.predecode and rows * self.d.vectors <= 2
        return first.start if few_sums and not more else 0

    def _dots(self, rows: int, limb: int) -> Iterator[str]:
        """A unit's eight quads. At most 15 · 128 · 16 = 30,720 gathers in a 16-bit lane, so it cannot saturate."""
        cells = list(product(range(rows), self.across))
        if not self.isa.has_byte_dot:
            yield "Shorts " + ", ".join(f"pairs{r}_{v} = {{}}" for r, v in cells) + ";"
        for quad in range(QUADS):
            raised = self._unshifted(rows, quad)
            if self.d.predecode:
                codes = [self._word(limb * QUADS + quad, v) for v in self.across]
            else:
                codes = [self._quad(quad, v, raised) if raised else self._limb(quad, limb, v) for v in self.across]
            lines = self._prefetches(quad) if limb == 0 else []
            lines += [f"Ints w{v} = (Ints)({code});" for v, code in enumerate(codes)]
            for r in range(rows):
                lines.append(f"Ints x{r} = splat<Ints>(load<int>(x + {r * self.d.segment + 4 * quad} + k));")
                if self.isa.has_byte_dot:
                    sums = [f"sum{r}_{v}" + (f"_up{raised}" if raised else "") for v in self.across]
                    lines += [f"{name} = dot_quads({name}, w{v}, x{r});" for v, name in enumerate(sums)]
                else:
                    lines += [f"pairs{r}_{v} += dot_pairs(w{v}, x{r});" for v in self.across]
            yield from _block("", lines)
        if not self.isa.has_byte_dot:
            yield from (f"sum{r}_{v} += add_pairs(pairs{r}_{v}, {16**limb});" for r, v in cells)

    def _integer_tile(self, rows: int) -> str:
        """The zero point stays out of the loop: Σ x · (code - zero) = Σ x · code - zero · Σ x."""
        cells = list(product(range(rows), self.across))
        start = ["const Summary* summary = b.summaries + s * b.x_rows;", *self._zeros()]
        start += [f"Ints sum{r}_{v} = zero{v} * summary[{r}].negated_sum;" for r, v in cells]
        raised = list(product(cells, sorted({self._unshifted(rows, quad) for quad in range(QUADS)} - {0})))
        start += [f"Ints sum{r}_{v}_up{bits} = {{}};" for (r, v), bits in raised]
        lowered = [f"sum{r}_{v} += sum{r}_{v}_up{bits} >> {bits};" for (r, v), bits in raised]
        step = [line for limb in range(self.limbs) for line in _block("", self._dots(rows, limb))]
        kept = [f"add_to({self._sum(r, v)}, sum{r}_{v});" for r, v in cells]
        if not self.d.whole_sums:
            scaled = {(r, v): f"as_floats(sum{r}_{v}) * scale{v} * summary[{r}].scale" for r, v in cells}
            kept = self._scales() + [f"add_to({self._sum(*cell)}, {value});" for cell, value in scaled.items()]
        loop = self._loop(UNIT, self.decoded_per_unit or self.d.bits, step)
        return self._function(f"tile_{rows}(Block b, Ahead& fetching)", start + loop + lowered + kept)

    def tiles(self) -> Iterator[str]:
        """The whole tile, and powers of two for the rows that are left over."""
        heights = sorted({self.d.rows, *(2**power for power in range(self.d.rows.bit_length()))}, reverse=True)
        yield from map(self._integer_tile if self.d.integer else self._float_tile, heights)
        choices = [f"if (left >= {rows}) return tile_{rows}(b, ahead), {rows};" for rows in heights[:-1]]
        yield "\n".join(
            _block(
                "INLINE int multiply_rows(const Block& b, i64 left, Ahead& ahead)",
                [*choices, "return tile_1(b, ahead), 1;"],
            )
        )

    def constants(self) -> str:
        d = self.d
        numbers = {
            "BITS": d.bits,
            "ROWS": d.rows,
            "COLS": self.cols,
            "SEGMENT": d.segment,
            "SPANS": d.spans,
            "BY_TABLE": bool(d.levels),
            "WEIGHT_GROUP": d.weight_group,
            "WEIGHT_BLOCK_ROWS": d.weight_block_rows,
            "X_GROUP": d.x_group,
            "INTEGER_TERMS": d.integer,
            "WHOLE_SUMS": d.whole_sums,
            "LIFTED": self.lifted,
            "DECODED_PER_UNIT": self.decoded_per_unit,
            "PREFETCH": d.prefetch,
            "PREFETCHES_PER_UNIT": self.hints,
            "FETCHED_IN_STAGING": self.fetched_in_staging,
        }
        lines = [f"constexpr int {name} = {int(value)};" for name, value in numbers.items()]
        lines += [
            f"using Term = {'i8' if d.integer else 'float'};",
            f"using Sum = {'int' if d.whole_sums else 'float'};",
        ]
        return "\n".join(["// This configuration.", *lines, ""])


@lru_cache(maxsize=256)
def generate(isa: Isa, design: Design) -> str:
    writer = Writer(isa, design)
    tiles = "\n\n".join(["// The register tiles.", writer.decoder(), *writer.tiles()]) + "\n"
    table = [design.levels, header("table.h")] if design.levels else []
    parts = header("numbers.h"), prelude(isa), writer.constants(), *table, header("tile.h"), tiles
    return "\n".join([*parts, header("staging.h"), header("epilogue.h"), header("product.h")])
