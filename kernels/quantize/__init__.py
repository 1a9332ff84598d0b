"""Quantize and dequantize, for FP8 and symmetric int8."""
