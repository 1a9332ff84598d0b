// Packs or unpacks contiguous rows.

struct Arguments {
  u8 *codes, *packed;
  i64 rows, length, offset, unpacking;
};

extern "C" int convert(const Arguments& a, int torch_threads) {
  i64 row_bytes = ceil_div(a.length, 32) * 4 * BITS;
#pragma omp parallel for num_threads(team_size(torch_threads, a.rows * a.length / VALUES_WORTH_A_THREAD))
  for (i64 row = 0; row < a.rows; ++row) {
    if (a.unpacking) unpack_row(a.packed + row * row_bytes, a.length, a.offset, a.codes + row * a.length);
    else pack_row(a.codes + row * a.length, a.length, a.offset, a.packed + row * row_bytes);
  }
  return 0;
}
