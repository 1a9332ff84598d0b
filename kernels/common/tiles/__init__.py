"""What both shells share: how warps divide a tile, the schedulers and the fused epilogue."""
