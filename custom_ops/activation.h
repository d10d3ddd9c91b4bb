// The activations, each with its derivative.
#pragma once

#include "vector.h"

namespace ISA {

// In the order of ACTIVATIONS in briskbert/config/sections.py.
enum ActivationKind : int64_t { kGelu, kGeluErf, kSGelu, kLRelu, kRelu, kSilu };

// x * sigmoid(x * (linear + cubic * x^2)). As (1 + tanh(u)) / 2 is sigmoid(2u), this covers Google's GELU too.
struct SigmoidGelu {
  float linear, cubic;

  INLINE Floats gate(Floats x) const { return 1 / (1 + exp(x * (-linear - cubic * x * x))); }
  INLINE Floats value(Floats x) const { return x * gate(x); }
  INLINE Floats slope(Floats x) const {
    const Floats s = gate(x);
    return s + x * s * (1 - s) * (linear + 3 * cubic * x * x);
  }
};

// x * Phi(x), with the normal distribution function from Abramowitz and Stegun 26.2.17 (error below 7.5e-8).
struct ErfGelu {
  static INLINE Floats density(Floats x) { return 0.39894228f * exp(-0.5f * x * x); }
  static INLINE Floats distribution(Floats x, Floats pdf) {
    const Floats t = 1 / (1 + 0.2316419f * abs(x));
    const Floats tail =
        pdf * t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    return x < 0 ? tail : 1 - tail;
  }
  INLINE Floats value(Floats x) const { return x * distribution(x, density(x)); }
  INLINE Floats slope(Floats x) const {
    const Floats pdf = density(x);
    return distribution(x, pdf) + x * pdf;
  }
};

// The same to within 0.0002, without an exponential or a division, for a result that is rounded to 8 bits anyway.
// Phi(x) - 1/2 is the odd polynomial that fits best up to 4, where it reaches 1/2.
struct RoughGelu {
  INLINE Floats value(Floats x) const {
    const Floats bounded = max(min(x, splat(4)), splat(-4)), s = bounded * bounded;
    const Floats high = -8.12187692e-4f + s * (4.77639174e-5f + s * (-1.58882941e-6f + s * 2.25882666e-8f));
    return max(x, splat(-4)) * (0.5f + bounded * (0.397870317f + s * (-6.45544291e-2f + s * (8.76369298e-3f + s * high))));
  }
};

struct LeakyRelu {
  float leak;

  INLINE Floats value(Floats x) const { return x > 0 ? x : x * leak; }
  INLINE Floats slope(Floats x) const { return x > 0 ? splat(1) : splat(leak); }
};

// Calls body(function) with one of the above.
template <class Body>
INLINE void with_activation(ActivationKind kind, float leak, Body body) {
  if (kind == kGelu || kind == kSGelu || kind == kSilu) {
    body(kind == kGelu ? SigmoidGelu{1.5957691216f, 1.5957691216f * 0.044715f} : SigmoidGelu{kind == kSilu ? 1 : 1.702f, 0});
  } else if (kind == kGeluErf) {
    body(ErfGelu{});
  } else {
    body(LeakyRelu{leak});
  }
}

}  // namespace ISA
