// Fills the cache, or attends to it for one token. All arithmetic is fp32.

constexpr i64 ELEMENT_BYTES = ELEMENT == FP32 ? 4 : 2, ROW_BYTES = SIZE * (SCALED ? 1 : ELEMENT_BYTES);
constexpr int BLOCK = 64;  // tokens, between two steps of the running softmax
using Head = float[SIZE];

// Rounds to the nearest even. Its size must be at most 448, or NaN.
INLINE u8 to_e4m3(float value) {
  u32 bits = bits_as<u32>(value), size = bits & 0x7fffffff;
  u32 normal = (size - 0x3c000000 + 0x7ffff + (size >> 20 & 1)) >> 20;
  u32 subnormal = bits_as<u32>(bits_as<float>(size) + 0x1p14f) - 0x46800000;  // the addition does the rounding
  return (size > 0x7f800000 ? 0x7f : size < 0x3c800000 ? subnormal : normal) | (bits >> 24 & 0x80);
}
INLINE float from_e4m3(u32 code) {
  float value = to_float<FP16>((code & 0x80) << 8 | (code & 0x7f) << 7) * 256;
  return (code & 0x7f) == 0x7f ? __builtin_nanf("") : value;
}

struct Cache {
  char* rows;
  float* scales;

  void write(i64 row, const Head& head) const {
    if (!SCALED) return write_as<ELEMENT>(rows + row * ROW_BYTES, ELEMENT_BYTES, SIZE, head);
    float largest = 0;
    for (float value : head) largest = greater(__builtin_fabsf(value), largest);
    float scale = scales[row] = greater(largest / 448, 0x1p-126f);
    for (int i = 0; i < SIZE; ++i) rows[row * ROW_BYTES + i] = to_e4m3(head[i] / scale);
  }

  // In place if it is fp32, and otherwise in `spare`.
  __attribute__((always_inline)) const float* read(i64 row, Head& spare) const {
    const char* at = rows + row * ROW_BYTES;
    for (int byte = 0; byte < ROW_BYTES; byte += 64) __builtin_prefetch(at + 16 * ROW_BYTES + byte);
    if (!SCALED && ELEMENT == FP32) return reinterpret_cast<const float*>(at);
    if (!SCALED) read_as<ELEMENT>(at, ELEMENT_BYTES, SIZE, spare);
    for (int i = 0; SCALED && i < SIZE; ++i) spare[i] = from_e4m3(u8(at[i])) * scales[row];
    return spare;
  }
};

struct Arguments {
  const char* qkv;
  char* out;
  Cache keys, values;
  const float* rotary;
  const int* positions;  // none, to fill the cache
  Matrices norm_weights[2];  // of queries and of keys
  const char* sinks;
  double eps, scale;
  i64 sequences, tokens, heads, key_heads, length, window;

  // Normed and rotated, unless it is a value; and then rounded.
  void read_head(i64 token, i64 head, i64 position, Head& to) const {
    read_as<ELEMENT>(qkv + (token * (heads + 2 * key_heads) + head) * SIZE * ELEMENT_BYTES, ELEMENT_BYTES, SIZE, to);
    if (head >= heads + key_heads) return;
    Head spare;
    if (norm_weights[0].data) normalize(to, SIZE, norm_weights[head >= heads], eps, spare);
    const float *cos = rotary + position * SIZE, *sin = cos + SIZE / 2;
    for (int i = 0; i < SIZE / 2; ++i) {
      float low = to[i], high = to[i + SIZE / 2];
      to[i] = to_float<ELEMENT>(from_float<ELEMENT>(low * cos[i] - high * sin[i]));
      to[i + SIZE / 2] = to_float<ELEMENT>(from_float<ELEMENT>(high * cos[i] + low * sin[i]));
    }
  }

  void write_out(i64 row, const Head& head) const {
    write_as<ELEMENT>(out + row * SIZE * ELEMENT_BYTES, ELEMENT_BYTES, SIZE, head);
  }
};

static void fill(const Arguments& a, i64 token) {
  i64 position = token % a.tokens, rotated = a.heads + a.key_heads;
  for (i64 index = 0; index < rotated + a.key_heads; ++index) {
    Head head;
    a.read_head(token, index, position, head);
    if (index < rotated) a.write_out(token * rotated + index, head);
    if (index < a.heads) continue;
    i64 row = (token / a.tokens * a.key_heads + (index - a.heads) % a.key_heads) * a.length + position;
    (index < rotated ? a.keys : a.values).write(row, head);
  }
}

// Each head of queries works out the new key and value for itself, so no thread waits for another.
static void attend(const Arguments& a, i64 sequence, i64 head) {
  i64 group = a.heads / a.key_heads, key_head = head / group, base = (sequence * a.key_heads + key_head) * a.length;
  i64 end = lesser<i64>(greater(a.positions[sequence], 0), a.length - 1);
  Head q, spare, sums;
  a.read_head(sequence, head, end, q);
  a.read_head(sequence, a.heads + key_head, end, spare);
  a.read_head(sequence, a.heads + a.key_heads + key_head, end, sums);
  if (head % group == 0) a.keys.write(base + end, spare), a.values.write(base + end, sums);

  float scale = a.scale, largest = dot_product(q, spare, SIZE) * scale, divisor = 1, weights[BLOCK];
  if (a.sinks) {
    float sink;
    read_as<ELEMENT>(a.sinks + head * ELEMENT_BYTES, ELEMENT_BYTES, 1, &sink);
    float top = greater(largest, sink), fade = exp_of(largest - top);
    for (float& sum : sums) sum *= fade;
    largest = top, divisor = fade + exp_of(sink - top);
  }
  for (i64 first = greater<i64>(end + 1 - a.window, 0); first < end; first += BLOCK) {
    i64 count = lesser<i64>(BLOCK, end - first);
    float top = largest;
    for (i64 i = 0; i < count; ++i) {
      weights[i] = dot_product(q, a.keys.read(base + first + i, spare), SIZE) * scale;
      top = greater(top, weights[i]);
    }
    for (i64 i = 0; i < count; ++i) weights[i] = exp_of(weights[i] - top);
    float fade = exp_of(largest - top), added = 0, part[SIZE] = {};
    for (i64 i = 0; i < count; ++i) {
      const float* value = a.values.read(base + first + i, spare);
      for (int term = 0; term < SIZE; ++term) part[term] += weights[i] * value[term];
      added += weights[i];
    }
    for (int term = 0; term < SIZE; ++term) sums[term] = sums[term] * fade + part[term];
    largest = top, divisor = divisor * fade + added;
  }
  for (float& sum : sums) sum /= divisor;
  a.write_out(sequence * a.heads + head, sums);
}

extern "C" int cached_attention(const Arguments& a, int torch_threads) {
  i64 tasks = a.sequences * (a.positions ? a.heads : a.tokens);
  return on_team(torch_threads, tasks, [&] {
    for (auto [task, end] = share_of(tasks); task < end; ++task)
      a.positions ? attend(a, task / a.heads, task % a.heads) : fill(a, task);
    return 0;
  });
}
