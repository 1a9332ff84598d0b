"""Products whose operands the tensor cores take as they are: fp32, 16-bit, FP8 and int8."""
