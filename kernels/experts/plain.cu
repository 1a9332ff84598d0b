// A grouped product of 16-bit floats, FP8 or int8. hopper.py explains the design.

// Each lane reads the scales of an 8-bit x from the stage, so each says when it is done.
#define RELEASERS (sizeof(ELEMENT) == 1 ? 32 : 1)

#include "gathering_loader.cuh"
#include "plain_weights.cuh"
#include "ragged_epilogue.cuh"
#include "shell.cuh"

HOPPER_KERNEL(grouped_gemm, GroupedScheduler, GatheringLoader<PlainWeights>, RaggedEpilogue)
