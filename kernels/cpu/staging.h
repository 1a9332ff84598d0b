// Brings operands into the layout that the register tiles read.

// A tile's lanes run across rows of the weight, so words of codes are transposed: `words` is [word][COLS].
INLINE void transpose_piece(const char* first_row, i64 row_step, u32* words) {
#pragma GCC unroll 8
  for (int col = 0; col < COLS; col += LANES) {
    const char* row = first_row + col * row_step;
    Ints a = gather(row, 4 * row_step), b = gather(row + row_step, 4 * row_step);
    Ints c = gather(row + 2 * row_step, 4 * row_step), d = gather(row + 3 * row_step, 4 * row_step);
    Ints ab = low_words(a, b), cd = low_words(c, d);
    store(words + col, low_pairs(ab, cd));
    store(words + col + COLS, high_pairs(ab, cd));
    ab = high_words(a, b), cd = high_words(c, d);
    store(words + col + 2 * COLS, low_pairs(ab, cd));
    store(words + col + 3 * COLS, high_pairs(ab, cd));
  }
}

// `bytes` of `rows` rows, from byte `start` on, in pieces of 16. What lies past `row_bytes` reads as zero.
// Memory must not idle meanwhile, so each piece prefetches `Fetched` bytes.
template <int Fetched>
static void stage_words(const Matrices& codes, i64 first_row, i64 rows, i64 start, i64 bytes, i64 row_bytes,
                        u32* __restrict words, Ahead* __restrict ahead = nullptr) {
  const char* corner = codes.at(first_row, start);
  i64 done = 0, row_step = codes.row_step, left = row_bytes - start;
  if (rows == COLS && codes.col_step == 1)
    for (; done < bytes && done + 16 <= left; done += 16) {
      for (int line = 0; line < Fetched; line += 64) ahead->fetch(Fetched / ceil_div(Fetched, 64));
      transpose_piece(corner + done, row_step, words + done / 4 * COLS);
    }
  for (; done < bytes; done += 16) {
    char padded[COLS][16] = {};
    for (i64 row = 0; row < rows; ++row) {
      const char* piece = corner + row * row_step + done * codes.col_step;
      if (codes.col_step == 1 && done + 16 <= left) __builtin_memcpy(padded[row], piece, 16);
      else for (i64 i = 0; i < lesser(16ll, left - done); ++i) padded[row][i] = piece[i * codes.col_step];
    }
    transpose_piece(padded[0], 16, words + done / 4 * COLS);
  }
}

// A span is the terms over which no scale changes: a segment, or half of one.
constexpr int SPAN = SEGMENT / SPANS;

INLINE i64 group_of(i64 span) { return WEIGHT_GROUP ? span * SPAN / greater(WEIGHT_GROUP, 1) : 0; }

// Each span's scale or zero point for each row, as its bits: `found` is [span][COLS].
// A row has `groups` of them. `spare` is as large as a block's words.
template <class Bits>
static void stage_blocks(const Matrices& blocks, i64 groups, i64 first_row, i64 rows, i64 first_span, i64 spans,
                         u32* __restrict spare, u32* __restrict found) {
  constexpr i64 SIZE = sizeof(Bits);
  auto group = [&](i64 span) { return SPANS > 1 ? lesser(group_of(span), groups - 1) : group_of(span); };
  i64 first = group(first_span), last = group(first_span + spans - 1);
  i64 bytes = ceil_div((last - first + 1) * SIZE, 16) * 16;
  if (WEIGHT_BLOCK_ROWS == 1 && blocks.col_step == SIZE && bytes <= groups * SIZE) {
    i64 start = lesser(first * SIZE, groups * SIZE - bytes);  // whole pieces, which end within the row
    stage_words<0>({blocks.data, 0, 0, blocks.row_step, 1, BYTE}, first_row, rows, start, bytes, groups * SIZE, spare);
    for (i64 span = 0; span < spans; ++span, found += COLS) {
      i64 byte = group(first_span + span) * SIZE - start;
      for (int col = 0; col < COLS; col += LANES)
        store(found + col, load<Words>(spare + byte / 4 * COLS + col) >> u32(byte % 4 * 8) & Bits(-1));
    }
    return;
  }
  for (i64 span = first_span; span < first_span + spans; ++span, found += COLS) {
    if (span > first_span && group(span) == group(span - 1)) {
      __builtin_memcpy(found, found - COLS, sizeof(u32) * COLS);
      continue;
    }
#pragma GCC unroll 1
    for (i64 row = 0; row < COLS; ++row)
      found[row] = load<Bits>(blocks.at((first_row + lesser(row, rows - 1)) / WEIGHT_BLOCK_ROWS, group(span)));
  }
}

template <Type Kind> INLINE void widen(u32* found, i64 count) {
  for (i64 i = 0; i < count; ++i) store(found + i, to_float<Kind>(found[i]));
}

static void stage_scales(const Matrices& scales, i64 groups, i64 first_row, i64 rows, i64 first_span, i64 spans,
                         u32* spare, u32* found) {
  if (scales.type == FP32) return stage_blocks<u32>(scales, groups, first_row, rows, first_span, spans, spare, found);
  if (BY_TABLE && scales.type > BYTE) {
    stage_blocks<u8>(scales, groups, first_row, rows, first_span, spans, spare, found);
    return scales.type == E8M0 ? widen<E8M0>(found, spans * COLS) : widen<E4M3>(found, spans * COLS);
  }
  stage_blocks<u16>(scales, groups, first_row, rows, first_span, spans, spare, found);
  scales.type == FP16 ? widen<FP16>(found, spans * COLS) : widen<BF16>(found, spans * COLS);
}

// A block of x's rows, as [segment][row][SEGMENT], in the weight's order of K and padded with zeros.
struct Activations {
  i64 rows;
  Term* terms;
  Summary* summaries;  // [segment][row], for integer terms
  float* factors;      // of each row: what the epilogue multiplies its sums by

  // `line` has room for a padded row, twice.
  void stage(const Matrices& x, const Matrices& x_scales, const int* order, i64 k, i64 source, i64 row, Term* line) const {
    i64 segments = ceil_div(k, SEGMENT);
    Term* unordered = order ? line + segments * SEGMENT : line;
    read_terms(x, source, k, unordered);
    if (order) for (i64 i = 0; i < k; ++i) line[i] = unordered[order[i]];
    for (i64 i = k; i < segments * SEGMENT; ++i) line[i] = 0;

    factors[row] = WHOLE_SUMS ? load<float>(x_scales.at(source, 0)) : 1.f;
    if constexpr (!INTEGER_TERMS && !DECODED_PER_UNIT) factors[row] = rescale(line, k);
    for (i64 segment = 0; segment < segments; ++segment, line += SEGMENT) {
      __builtin_memcpy(terms + (segment * rows + row) * SEGMENT, line, sizeof(Term) * SEGMENT);
      if constexpr (INTEGER_TERMS) {
        int sum = 0;
        for (int i = 0; i < SEGMENT; ++i) sum += line[i];
        i64 group = X_GROUP ? segment * SEGMENT / greater(X_GROUP, 1) : 0;
        summaries[segment * rows + row] = {-sum, load<float>(x_scales.at(source, group))};
      }
    }
  }

 private:
  static void read_terms(const Matrices& x, i64 row, i64 k, float* line) { x.read(row, 0, k, line); }
  static void read_terms(const Matrices& x, i64 row, i64 k, i8* line) {
    if (x.col_step == 1) __builtin_memcpy(line, x.at(row, 0), k);
    else for (i64 i = 0; i < k; ++i) line[i] = *x.at(row, i);
  }

  // Lifted weights are 2^24 too large. x takes that up, unless it is so small that it would underflow.
  // A huge x shrinks further, since its sums meet their scales only afterwards. Returns what the epilogue makes up.
  template <class T> static float rescale(T* line, i64 k) {
    u32 bits = 0;
    for (i64 i = 0; i < k; ++i) bits = greater(bits, bits_as<u32>(line[i]) & 0x7fffffff);
    float largest = bits_as<float>(bits), owed = largest < 0x1p-40f ? 0x1p-24f : largest > 0x1p80f ? 0x1p24f : 1.f;
    for (i64 i = 0; i < k; ++i) line[i] *= (LIFTED ? 0x1p-24f : 1.f) / owed;
    return owed;
  }
};
