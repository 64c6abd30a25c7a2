// Transcendental functions on vectors, good to about 2e-7. NaN goes through them.
#pragma once
#include "kernels.h"

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. It is exactly 0 below -80, which keeps slow subnormals out of sums.
INLINE vec exponential(vec x) {
  const float rounder = 0x1.8p23f; // Adding it leaves the nearest integer in the low bits.
  x = choose(x > 88.0f, splat(88.0f), x);
  vec shifted = mul_add(x, splat(1.44269504f), splat(rounder));
  vec n = shifted - rounder;
  vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
  vec series = mul_add(splat(1.0f / 720), r, splat(1.0f / 120));
  series = mul_add(mul_add(series, r, splat(1.0f / 24)), r, splat(1.0f / 6));
  series = mul_add(mul_add(mul_add(series, r, splat(0.5f)), r, splat(1.0f)), r, splat(1.0f));
  return zero_below(x, -80.0f, series * (vec)(((uvec)shifted + 127) << 23));
}

// 2^x for x <= 0, good to 4e-6, which is finer than a 16-bit integer. It is exactly 0 below -40.
INLINE vec power_of_two(vec x) {
  const vec shifted = x + (0x1.8p23f + 127);
  const vec r = x - (shifted - (0x1.8p23f + 127));
  vec series = mul_add(mul_add(splat(0.009582856f), r, splat(0.055906468f)), r, splat(0.240240988f));
  series = mul_add(mul_add(series, r, splat(0.693124189f)), r, splat(1.0f));
  return zero_below(x, -40.0f, series * (vec)((uvec)shifted << 23));
}

INLINE vec sigmoid(vec x) { return zero_below(x, -80.0f, 1.0f / (1.0f + exponential(-x))); }

// tanh(x). Near 0 the closed form cancels, so the series takes over.
INLINE vec hyperbolic_tangent(vec x) {
  vec square = x * x;
  vec series = mul_add(mul_add(splat(-17.0f / 315), square, splat(2.0f / 15)), square, splat(-1.0f / 3));
  return choose(square < 0.04f, mul_add(series * square, x, x), 2.0f * sigmoid(2.0f * x) - 1.0f);
}

// The standard normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
INLINE vec normal_cdf(vec x) {
  vec z = larger(x, -x) * 0.70710678f;
  vec t = 1.0f / mul_add(z, splat(0.3275911f), splat(1.0f));
  vec series = mul_add(mul_add(splat(1.061405429f), t, splat(-1.453152027f)), t, splat(1.421413741f));
  series = mul_add(mul_add(series, t, splat(-0.284496736f)), t, splat(0.254829592f));
  vec tail = 0.5f * t * series * exponential(-z * z);
  return choose(x < 0.0f, tail, 1.0f - tail);
}

// log(1 + exp(x)), by log(1 + u) = 2 atanh(u / (2 + u)), whose argument is at most 1/3 for u = exp(-|x|).
INLINE vec softplus(vec x) {
  vec u = exponential(-larger(x, -x));
  vec s = u / (2.0f + u);
  vec square = s * s;
  vec series = splat(1.0f / 13);
  for (int power = 11; power > 0; power -= 2) series = mul_add(series, square, splat(1.0f / power));
  return mul_add(2.0f * s, series, choose(x < 0.0f, splat(0), x));
}

INLINE vec activate(int activation, vec x) {
  switch (activation) {
  case SILU: return x * sigmoid(x);
  case GELU: return x * normal_cdf(x);
  case GELU_TANH: return x * sigmoid(1.59576912f * mul_add(0.044715f * x * x, x, x));
  case RELU: return choose(x < 0.0f, splat(0), x);
  case SIGMOID: return sigmoid(x);
  case TANH: return hyperbolic_tangent(x);
  case SOFTPLUS: return softplus(x);
  default: return x;
  }
}
