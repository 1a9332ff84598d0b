// A row of codes, packed and unpacked. Signed codes are stored raised by `offset`, and a last unit is padded with 0.

INLINE void pack_row(const u8* codes, i64 length, u8 offset, u8* packed) {
  for (i64 start = 0; start < length; start += 32, packed += 4 * BITS) {
    u8 unit[32] = {};
    if (start + 32 <= length) for (int i = 0; i < 32; ++i) unit[i] = codes[start + i] + offset;
    else for (int i = 0; i < length - start; ++i) unit[i] = codes[start + i] + offset;
    pack_unit(unit, packed);
  }
}

INLINE void unpack_row(const u8* packed, i64 length, u8 offset, u8* codes) {
  for (i64 start = 0; start < length; start += 32, packed += 4 * BITS) {
    u8 unit[32];
    unpack_unit(packed, unit);
    if (start + 32 <= length) for (int i = 0; i < 32; ++i) codes[start + i] = unit[i] - offset;
    else for (int i = 0; i < length - start; ++i) codes[start + i] = unit[i] - offset;
  }
}
