// A sparse triangular solve. solve.py explains the design and defines the macros.
using u32 = unsigned;
using i64 = long long;
#define DEVICE __device__ __forceinline__

template <int Bytes> struct Whole { using Type = int; };
template <> struct Whole<8> { using Type = i64; };
using Word = Whole<sizeof(REAL)>::Type;
constexpr Word kUnsolved = -1;  // as a float it is a NaN, which `publish` exchanges for another
constexpr int kAtOnce = 4;      // entries of a row whose loads are in flight together
constexpr int kNeighbours = 8;  // words of a sector

struct Value {
  REAL real, imaginary;

  static DEVICE Value at(const REAL* values, i64 place) { return {values[PARTS * place], PARTS > 1 ? values[2 * place + 1] : 0}; }

  DEVICE void subtract(Value a, Value b) {
    real -= a.real * b.real;
    if (PARTS > 1) real += a.imaginary * b.imaginary, imaginary -= a.real * b.imaginary + a.imaginary * b.real;
  }

  // Scaled first, since the divisor's square may not fit.
  DEVICE Value over(Value by) const {
    if (PARTS == 1) return {real / by.real};
    REAL size = fmax(fabs(by.real), fabs(by.imaginary)), c = by.real / size, d = by.imaginary / size, square = c * c + d * d;
    return {(real * c + imaginary * d) / square / size, (imaginary * c - real * d) / square / size};
  }
};

struct Params {
  const STARTS* starts;
  const COLUMNS* columns;
  const REAL *values, *b;
  REAL* out;
  Word* solved;  // [row][column][part], and then one for each row, its place in `order`
  u32* counters;  // two of tickets, and the rows in `order`
  int* order;
  i64 entries, k, b_row, b_col, out_row, out_col;
  int rows;
};

extern "C" __global__ void forget(const Params p) {
  i64 first = i64(blockIdx.x) * blockDim.x + threadIdx.x, count = (p.k * PARTS + ORDERED) * p.rows;
  for (i64 i = first; i < count; i += i64(gridDim.x) * blockDim.x) p.solved[i] = kUnsolved;
  if (first < 3) p.counters[first] = 0;
}

// Blocks number themselves as they start. So whatever one waits for belongs to a block that has started too.
DEVICE u32 take_ticket(u32* counter) {
  __shared__ u32 ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(counter, 1);
  __syncthreads();
  return ticket;
}

DEVICE int row_at(const Params& p, int turn) { return UPPER ? p.rows - 1 - turn : turn; }

// Calls `use` for each entry of the row's triangle once its column has its `Words`, the farthest first, and then `finish`.
// No lane ever blocks, since the row that it waits for may be its neighbour's.
template <int Words, bool ReadsValues, class Use, class Finish>
DEVICE void walk_row(const Params& p, int row, bool is_done, const volatile Word* solved, i64 step, Use use, Finish finish) {
  // Held in bounds, whatever the indices are.
  i64 first = is_done ? 0 : min(max(i64(p.starts[row]), 0ll), p.entries);
  i64 end = is_done ? 0 : min(max(i64(p.starts[row + 1]), first), p.entries);
  int columns[kAtOnce] = {};  // -1 for an entry that is ignored
  Value values[kAtOnce];
  Word words[kAtOnce][Words];
  for (bool has_entries = false, polls_one = false; __any_sync(~0u, !is_done);) {
    bool is_ready = !is_done;
    if (!is_done) {
#pragma unroll
      for (int i = 0; i < kAtOnce && !has_entries; ++i) {
        i64 entry = UPPER ? end - 1 - i : first + i, column = i < end - first ? p.columns[entry] : -1;
        columns[i] = (UPPER ? row <= column && column < p.rows : 0 <= column && column <= row) ? column : -1;
        if (ReadsValues && i < end - first) values[i] = Value::at(p.values, entry);
#pragma unroll
        for (int word = 0; word < Words; ++word) words[i][word] = columns[i] < 0 || columns[i] == row ? 0 : kUnsolved;
      }
      bool may_poll = true;
#pragma unroll
      for (int i = kAtOnce * Words - 1; i >= 0; --i) {
        Word& word = words[i / Words][i % Words];
        if (may_poll && word == kUnsolved) word = solved[columns[i / Words] * step + i % Words], may_poll = !polls_one;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * Words; ++i) is_ready &= words[i / Words][i % Words] != kUnsolved;
      has_entries = !is_ready;
    }
    if (is_ready) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (columns[i] >= 0) use(columns[i], values[i], reinterpret_cast<const REAL*>(words[i]));
      if (UPPER) end -= kAtOnce;
      else first += kAtOnce;
      if ((is_done = first >= end)) finish();
    }
    polls_one = false;
    if (__any_sync(~0u, is_ready)) continue;
    // Where lanes wait for scattered rows, every poll is a request of its own to L2. So each polls its nearest alone.
    bool is_apart = !is_done & abs(columns[0] - __shfl_up_sync(~0u, columns[0], 1)) > kNeighbours;
    polls_one = __popc(__ballot_sync(~0u, is_apart)) > kNeighbours;
    if (PAUSE) __nanosleep(PAUSE);  // spinning warps would take all of L2's time
  }
}

// Lists the rows in the order in which they could be solved. That varies between calls, and no result depends on it.
extern "C" __global__ void __launch_bounds__(THREADS) find_order(const Params p) {
  i64 turn = i64(take_ticket(p.counters + 1)) * THREADS + threadIdx.x;
  int row = row_at(p, min(turn, i64(p.rows - 1)));
  volatile Word* places = p.solved + p.k * PARTS * p.rows;
  walk_row<1, false>(p, row, turn >= p.rows, places, 1, [](int, Value, const REAL*) {}, [&] {
    u32 place = atomicAdd(p.counters + 2, 1);
    places[row] = place, p.order[place] = row;
  });
}

DEVICE void publish(volatile Word* target, REAL value) {
  Word bits = reinterpret_cast<const Word&>(value);
  *target = bits == kUnsolved ? kUnsolved - 1 : bits;
}

extern "C" __global__ void __launch_bounds__(THREADS) solve_rows(const Params p) {
  u32 ticket = take_ticket(p.counters), chunks = (p.k + LANES - 1) / LANES;
  i64 turn = i64(ticket / chunks) * (THREADS / LANES) + threadIdx.x / LANES, col = i64(ticket % chunks) * LANES + threadIdx.x % LANES;
  bool is_outside = turn >= p.rows || col >= p.k;
  int row = is_outside ? 0 : ORDERED ? p.order[turn] : row_at(p, turn);
  Value sum = is_outside ? Value{} : Value::at(p.b, row * p.b_row + col * p.b_col), diagonal = {};
  volatile Word* solved = p.solved + col * PARTS;
  auto use = [&](int column, Value value, const REAL* known) {
    if (column == row) diagonal.real += value.real, diagonal.imaginary += value.imaginary;
    else sum.subtract(value, {known[0], known[PARTS - 1]});
  };
  walk_row<PARTS, true>(p, row, is_outside, solved, p.k * PARTS, use, [&] {
    Value found = UNIT ? sum : sum.over(diagonal);
    REAL parts[] = {found.real, found.imaginary};
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      publish(solved + row * p.k * PARTS + part, parts[part]);
      p.out[PARTS * (row * p.out_row + col * p.out_col) + part] = parts[part];
    }
  });
}
