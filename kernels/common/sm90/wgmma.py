"""Writes the wgmma instruction for each of a tile's widths: it names each accumulator register as an operand."""

from functools import cache

HEADER = "wgmma_instruction.cuh"
PTX_TYPES = {"fp16": "f16", "bf16": "bf16", "e4m3": "e4m3", "e5m2": "e5m2", "int8": "s8"}


def _instruction(a_element: str, b_element: str, cols: int) -> str:
    count = cols // 2
    sum_type, constraint, ptx_sum = ("int", "r", "s32") if a_element == "int8" else ("float", "f", "f32")
    # After the operands: whether to add, then for floats the signs, and for 16 bits whether each is transposed.
    terms, tail = 32, "" if a_element == "int8" else ", 1, 1"
    if a_element in ("fp16", "bf16"):
        terms, tail = 16, f", 1, 1, %{count + 3}, %{count + 4}"
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    return f"""// sums (+)= A * B^T, for 64 x {cols} x {terms}.
template <int Add, int TransposeA, int TransposeB> DEVICE void wgmma({sum_type} (&sums)[{count}], u64 a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{cols}k{terms}.{ptx_sum}.{PTX_TYPES[a_element]}.{PTX_TYPES[b_element]}"
               " {{{registers}}}, %{count}, %{count + 1}, %{count + 2}{tail};"
               : {sums}
               : "l"(a), "l"(b), "n"(Add), "n"(TransposeA), "n"(TransposeB));
}}
"""


def _register_instruction(element: str, cols: int) -> str:
    count, b_type = cols // 2, PTX_TYPES[element]
    sum_type, constraint, ptx_sum = ("int", "r", "s32") if element == "int8" else ("float", "f", "f32")
    terms, a_type, tail = (32, b_type, "") if element == "int8" else (32, "e4m3", ", 1, 1")
    if element in ("fp16", "bf16"):
        terms, a_type, tail = 16, b_type, ", 1, 1, 0"
    registers, a = (", ".join(f"%{i}" for i in places) for places in (range(count), range(count, count + 4)))
    sums = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    return f"""// sums (+)= A * B^T, for 64 x {cols} x {terms}.
template <int Add> DEVICE void wgmma({sum_type} (&sums)[{count}], const int (&a)[4], u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{cols}k{terms}.{ptx_sum}.{a_type}.{b_type}"
               " {{{registers}}}, {{{a}}}, %{count + 4}, %{count + 5}{tail};"
               : {sums}
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(Add));
}}
"""


@cache
def instruction_header(a_element: str, b_element: str, *widths: int) -> tuple[str, str]:
    return HEADER, "".join(_instruction(a_element, b_element, cols) for cols in widths)


@cache
def register_instruction_header(element: str, *widths: int) -> tuple[str, str]:
    """With A in four registers of each thread. It has B's `element`, or for FP8 is e4m3."""
    return HEADER, "".join(_register_instruction(element, cols) for cols in widths)
