// Looks codes up in LEVELS, which repeats a table of fewer than 16 values.

struct Terms { Floats of_byte[4]; };

struct BytePlanes {
  u8 bytes[4][4 * LANES] = {};  // of the values, in every 16
  bool has_low_half = false;

  constexpr BytePlanes() {
    for (int i = 0; i < 16 * LANES; ++i) bytes[i % 4][i / 4] = LEVELS[i / 4 % 16] >> i % 4 * 8;
    for (u32 level : LEVELS) has_low_half |= u16(level) != 0;
  }
};
constexpr BytePlanes PLANES;

// Bits above a code's own are ignored.
INLINE Terms look_up(Words quad) {
  Terms found;
#if defined(__AVX512F__)
#pragma GCC unroll 4
  for (int byte = 0; byte < 4; ++byte) found.of_byte[byte] = _mm512_permutexvar_ps((__m512i)(quad >> 8 * byte), load<__m512>(LEVELS));
#elif defined(__AVX2__)
  // A shuffle looks up one byte of 32 values at once. The codes are turned first, so that interleaving sorts the values.
  __m256i turn = _mm256_setr_epi32(0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703, 0x0c080400, 0x0d090501, 0x0e0a0602, 0x0f0b0703);
  __m256i codes = _mm256_shuffle_epi8((__m256i)(quad & 0x0f0f0f0f), turn), planes[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) planes[i] = _mm256_shuffle_epi8(load<__m256i>(PLANES.bytes[i]), codes);
#pragma GCC unroll 4
  for (int pair = 0; pair < 2; ++pair) {
    auto both = [&](int i) { return pair ? _mm256_unpackhi_epi8(planes[i], planes[i + 1]) : _mm256_unpacklo_epi8(planes[i], planes[i + 1]); };
    __m256i low = PLANES.has_low_half ? both(0) : __m256i{}, high = both(2);
    found.of_byte[2 * pair] = (Floats)_mm256_unpacklo_epi16(low, high);
    found.of_byte[2 * pair + 1] = (Floats)_mm256_unpackhi_epi16(low, high);
  }
#else
#pragma GCC unroll 16
  for (int i = 0; i < 4 * LANES; ++i) found.of_byte[i % 4][i / 4] = bits_as<float>(LEVELS[quad[i / 4] >> i % 4 * 8 & 15]);
#endif
  return found;
}
