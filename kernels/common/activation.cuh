// The activations. Each lets NaN through, which fmaxf would not.
#pragma once
#include "numbers.cuh"

enum class Activation { none, relu, gelu, gelu_tanh, silu, clamped };

DEVICE float times_sigmoid(float value, float gate) { return __fdividef(value, 1.f + __expf(-gate)); }

template <Activation Kind> DEVICE float activate(float v) {
  if constexpr (Kind == Activation::relu) return v < 0.f ? 0.f : v;
  else if constexpr (Kind == Activation::gelu) return 0.5f * v * (1.f + erff(v * 0.70710678f));
  // (1 + tanh u) / 2 is sigmoid(2u), and exp is far more exact than the hardware's tanh.
  else if constexpr (Kind == Activation::gelu_tanh) return times_sigmoid(v, v * (1.59576912f + 0.07135482f * v * v));
  else if constexpr (Kind == Activation::silu) return times_sigmoid(v, v);
  else return v;
}

// `clamped` is gpt-oss's gate.
template <Activation Kind> DEVICE float gated(float gate, float up) {
  if constexpr (Kind != Activation::clamped) return activate<Kind>(gate) * up;
  gate = gate > 7.f ? 7.f : gate;
  return times_sigmoid(gate, 1.702f * gate) * ((up > 7.f ? 7.f : up < -7.f ? -7.f : up) + 1.f);
}

// Brings a value into the range of an FP8 output. 0 * infinity is NaN, which survives the saturation.
template <class Out> DEVICE float for_output(float value, const float* out_scale) {
  return sizeof(Out) == 1 ? fmaf(value, 1.f / *out_scale, 0.f * value) : value;
}
