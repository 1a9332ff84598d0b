extern "C" __global__ void trouble() {
  if (MODE == 1) *reinterpret_cast<volatile int*>(16) = 1;
  if (MODE == 2)
    for (long long start = clock64(); clock64() - start < 50'000'000'000;) {}
}
