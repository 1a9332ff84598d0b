"""Products of unquantized fp16, bf16 and fp32 operands."""
