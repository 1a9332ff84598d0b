"""The floats that need no scale."""

import torch

from ..element import Element

FP64 = Element("fp64", torch.float64, 64, standalone=False)
COMPLEX64 = Element("complex64", torch.complex64, 64, standalone=False)
COMPLEX128 = Element("complex128", torch.complex128, 128, standalone=False)
FP32 = Element("fp32", torch.float32, 32)
TF32 = Element("tf32", torch.float32, 32)
FP16 = Element("fp16", torch.float16, 16)
BF16 = Element("bf16", torch.bfloat16, 16)
