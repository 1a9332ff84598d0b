// out = x^T * x. hopper.py explains the design.
#include "direct_loader.cuh"
#include "shell.cuh"
#include "strip_writer.cuh"

// Stores each chunk twice, the second time transposed.
struct MirrorEpilogue {
  using Writer = StripWriter<ELEMENT, CHUNK_COLS, CHUNK_SLOTS, OUT_TRANSPOSED, OUT_ALIGNED>;
  using Mirror = StripWriter<ELEMENT, CHUNK_COLS, CHUNK_SLOTS, MIRROR_TRANSPOSED, OUT_ALIGNED>;
  static constexpr int kWarpBytes = Writer::kWarpBytes;

  struct Params {
    TensorMap map, mirror_map;
    Matrices<ELEMENT> out, mirrored;

    DEVICE void prefetch_maps() const {
      if (OUT_ALIGNED) map.prefetch_self(), mirror_map.prefetch_self();
    }
  };

  const Params& p;
  const Shape shape;
  Writer writer;
  int warp;

  DEVICE MirrorEpilogue(const Params& p, const Shape& shape, u32 chunks, int warp)
      : p(p), shape(shape), writer{p.map, p.out, chunks}, warp(warp) {}

  DEVICE void prefetch(const Tile&) const {}

  template <class Loader, class Sums, class Scales>
  DEVICE void store(const Sums& sums, const Scales&, const Tile& tile, const Schedule&) {
    // A square on the diagonal is its own mirror image: both halves add the same products in the same order.
    bool on_diagonal = tile.row < tile.col + TILE_COLS;
#pragma unroll
    for (int col = 0; col < TILE_COLS; col += CHUNK_COLS) {
      Strip place = tile.strip(shape, warp, 0, col);
      writer.write(Loader::chunk(sums, 0, 0, col), place);
      if (on_diagonal) continue;
      Mirror mirror{p.mirror_map, p.mirrored, writer.ring, writer.slot};
      mirror.write(Loader::chunk(sums, 0, 0, col), place);
      writer.slot = mirror.slot;
    }
  }

  DEVICE void finish() const { writer.finish(); }
};

HOPPER_KERNEL(hopper_gram, TriangularScheduler, DirectLoader, MirrorEpilogue)
