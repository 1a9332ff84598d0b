// By the wall, so that a wait is as long on a card that other tests share.
__device__ long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void trouble() {
  if (MODE == 1) *reinterpret_cast<volatile int*>(16) = 1;
  if (MODE >= 2)
    for (long long start = nanoseconds(); nanoseconds() - start < (MODE == 2 ? 30'000'000'000 : 250'000'000);) {}
}
