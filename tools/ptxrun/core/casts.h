// `cvt`: conversions between types, and rounding to whole numbers.
#pragma once

#include <limits>

#include "arithmetic.h"

template <class To, class From> void define_cast(const char* name) {
  define<To, From>(name, "", [](From a) { return a; });
}

template <class To> void define_pair_cast(const char* name) {
  define<u32, float, float>(name, ".f32", [](To high, To low) { return to_bits(high) << 16 | to_bits(low); });
}

template <class From> void define_casts_from(const char* type) {
  auto same = [](From a) { return a; };
  define<u8, From>("cvt.u8", type, same), define<int8_t, From>("cvt.s8", type, same);
  define<u16, From>("cvt.u16", type, same), define<int16_t, From>("cvt.s16", type, same);
  define<u32, From>("cvt.u32", type, same), define<int32_t, From>("cvt.s32", type, same);
  define<u64, From>("cvt.u64", type, same), define<int64_t, From>("cvt.s64", type, same);
  define<float, From>("cvt.rn.f32", type, same), define<double, From>("cvt.rn.f64", type, same);
  define<Half, From>("cvt.rn.f16", type, [](From a) { return Half(double(a)); });
  define<Bfloat, From>("cvt.rn.bf16", type, [](From a) { return Bfloat(float(a)); });
}

// A value beyond the type's range gives its nearest end, and a NaN gives 0.
template <class To> To saturated(double whole) {
  using Limits = std::numeric_limits<To>;
  return whole != whole ? 0 : whole >= double(Limits::max()) ? Limits::max()
         : whole <= double(Limits::min()) ? Limits::min() : To(whole);
}

template <class To, class From> void define_to_integer(const string& types, const string& flush) {
  define<To, From>(("cvt.rzi" + flush).c_str(), types.c_str(), [](From a) { return saturated<To>(a); });
  define<To, From>(("cvt.rni" + flush).c_str(), types.c_str(),
                   [](From a) { return saturated<To>(std::nearbyint(double(a))); });
}

template <class From> void define_to_integers(const string& type, const string& flush = "") {
  define_to_integer<int8_t, From>(".s8" + type, flush), define_to_integer<u8, From>(".u8" + type, flush);
  define_to_integer<int16_t, From>(".s16" + type, flush), define_to_integer<u16, From>(".u16" + type, flush);
  define_to_integer<int32_t, From>(".s32" + type, flush), define_to_integer<u32, From>(".u32" + type, flush);
  define_to_integer<int64_t, From>(".s64" + type, flush), define_to_integer<u64, From>(".u64" + type, flush);
}

template <class T, class As> void define_roundings(const char* types) {
  define<T, T>("cvt.rni", types, [](As a) { return std::nearbyint(a); });
  define<T, T>("cvt.rmi", types, [](As a) { return std::floor(a); });
  define<T, T>("cvt.rpi", types, [](As a) { return std::ceil(a); });
  define<T, T>("cvt.rzi", types, [](As a) { return std::trunc(a); });
}

inline void define_casts() {
  define_casts_from<int8_t>(".s8"), define_casts_from<int16_t>(".s16"), define_casts_from<int32_t>(".s32");
  define_casts_from<u8>(".u8"), define_casts_from<u16>(".u16"), define_casts_from<u32>(".u32");
  define_casts_from<int64_t>(".s64"), define_casts_from<u64>(".u64");
  define_cast<float, Half>("cvt.f32.f16"), define_cast<Half, float>("cvt.rn.f16.f32");
  define_cast<float, Bfloat>("cvt.f32.bf16"), define_cast<Bfloat, float>("cvt.rn.bf16.f32");
  define_cast<double, float>("cvt.f64.f32"), define_cast<float, double>("cvt.rn.f32.f64");
  define_pair_cast<Half>("cvt.rn.f16x2"), define_pair_cast<Bfloat>("cvt.rn.bf16x2");
  define<u32, u32>("cvt.rna.tf32", ".f32", [](u32 a) {
    return (std::isfinite(from_bits<float>(a)) ? a + 0x1000 : a) & ~0x1fff;
  });
  define_cast<Half, double>("cvt.rn.f16.f64"), define_cast<Bfloat, double>("cvt.rn.bf16.f64");
  define_cast<double, Half>("cvt.f64.f16"), define_cast<double, Bfloat>("cvt.f64.bf16");
  define_to_integers<Half>(".f16"), define_to_integers<Bfloat>(".bf16"), define_to_integers<double>(".f64");
  define_to_integers<float>(".f32"), define_to_integers<float>(".f32", ".ftz");
  define_roundings<float, float>(".f32.f32"), define_roundings<Flushed, float>(".ftz.f32.f32");
  define_roundings<double, double>(".f64.f64");
  for (auto name : {"cvt.sat", "cvt.ftz.sat"})
    define<float, float>(name, ".f32.f32", [](float a) { return a > 0 ? std::min(a, 1.f) : 0.f; });
}
