// A grouped product of 16-bit floats, FP8 or int8. hopper.py explains the design.
#include "gathering_loader.cuh"
#include "plain_weights.cuh"
#include "ragged_epilogue.cuh"
#include "shell.cuh"

HOPPER_KERNEL(grouped_gemm, GroupedScheduler, GatheringLoader<PlainWeights>, RaggedEpilogue)
