// Fetches into L2 ahead of need. Unlike a load, this may come before `wait_for_previous_grid`: L2 is where that
// grid's writes land, so nothing stale can be read. Memory then stays busy while one kernel ends and the next begins.
#pragma once
#include "tma.cuh"

DEVICE void warm(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

DEVICE void warm(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), CORNER(at));
}
