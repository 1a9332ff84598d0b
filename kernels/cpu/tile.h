// What a register tile is given.

struct Summary { int negated_sum; float scale; };  // of one segment of a row of integer x

// Prefetches the next task's weights, at the pace at which this task's are used.
// It goes round several places in them, since memory is a quarter faster with several pages in flight.
struct Ahead {
  static constexpr i64 PLACES = 8;
  const char *at, *end;
  i64 gap, span;

  Ahead(const char* first, i64 bytes) : at(first), gap(ceil_div(bytes, 64 * PLACES) * 64), span(PLACES * gap) {
    end = first + span;
  }
  // Each place moves on by `step` for each round.
  __attribute__((always_inline)) void fetch(i64 step) {
    __builtin_prefetch(at, 0, PREFETCH == 1 ? 3 : 2);
    at += gap;
    at -= at >= end ? span - step : 0;
  }
};

struct Block {
  const u32* words;   // [word][COLS], or once decoded, [term or four terms][COLS]
  const u32* scales;  // [span][COLS], as floats
  const u32* zeros;
  const Term* x;             // [segment][row][SEGMENT]
  const Summary* summaries;  // [segment][row]
  i64 x_rows, segments;
  Sum* sums;  // [row][sums_step], added to
  i64 sums_step;
  i64 fetch_step;
};

template <class Vector> INLINE void add_to(void* at, Vector more) { store(at, load<Vector>(at) + more); }
