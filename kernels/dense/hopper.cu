// out = epilogue(A * B^T). hopper.py explains the design.
#include "direct_loader.cuh"
#include "epilogue.cuh"
#include "shell.cuh"

HOPPER_KERNEL(hopper_gemm, DenseScheduler<true>, DirectLoader, FusedEpilogue)
