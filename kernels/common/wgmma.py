"""Writes the wgmma instruction for a tile width: it names each accumulator register as an operand."""

from functools import cache

PTX_TYPES = {"fp16": "f16", "bf16": "bf16"}


@cache
def instruction_header(element: str, cols: int) -> tuple[str, str]:
    count, kind = cols // 2, PTX_TYPES[element]
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    text = f"""// sums += A * B^T, for 64 x {cols} x 16.
template <int TransposeA, int TransposeB> DEVICE void wgmma(float (&sums)[{count}], u64 a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{cols}k16.f32.{kind}.{kind}"
               " {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, %{count + 2}, %{count + 3};"
               : {sums}
               : "l"(a), "l"(b), "n"(TransposeA), "n"(TransposeB));
}}
"""
    return "wgmma_instruction.cuh", text
