"""QLoRA's NormalFloat: quantiles of a Gaussian, with an exact zero."""

from ..codebooks import Codebook

NEGATIVE = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
POSITIVE = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1

NF4 = Codebook.of("nf4", (*NEGATIVE, 0, *POSITIVE), usual_blocks=("g64",))
