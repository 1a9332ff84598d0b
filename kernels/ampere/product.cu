// Every product of this shell. launch.py defines the macros.
#include "shell.cuh"

#if DECODED
#include "decoded.cuh"
using Loader = DecodingLoader;
#else
#include "plain.cuh"
using Loader = PlainLoader;
#endif

#if GROUPED
#include "ragged_epilogue.cuh"
using Product = AmpereShell<GroupedScheduler, Loader, RaggedEpilogue>;
#else
#include "epilogue.cuh"
using Product = AmpereShell<DenseScheduler<true>, Loader, FusedEpilogue>;
#endif

extern "C" __global__ void __launch_bounds__(THREADS, PER_SM) ampere_gemm(const __grid_constant__ Product::Params params) {
  Product::run(params);
}
