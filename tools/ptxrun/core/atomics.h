// `atom` and `red` on global memory. Blocks and warps run one after another, so every access is atomic.
#pragma once

#include "arithmetic.h"
#include "memory.h"

// Each of a vector's `parts` registers holds `ways` values. `red` is `atom` without the old values.
template <class T> void update(Warp& warp, T (*join)(T, T), int parts, int ways, int results) {
  constexpr int WIDTH = 8 * sizeof(T);
  Access access = access_at(warp, results, parts * ways * sizeof(T), false);
  FOR_LANES(lane, access.lanes) {
    T* at = (T*)global_at(warp, access.address[lane], access.bytes, true);
    for (int part = 0; part < parts; part++) {
      u64 given = warp[results + 2 + part][lane], old = 0;
      for (int way = 0; way < ways; way++, at++)
        old |= to_bits(std::exchange(*at, join(*at, from_bits<T>(given >> way * WIDTH)))) << way * WIDTH;
      if (results) warp[part][lane] = old;
    }
  }
  count_global(warp, access, STORE);
}

template <class T> void define_update(const string& name, T (*join)(T, T), int parts = 1, int ways = 1) {
  for (int results : {0, parts})
    opcodes[(results ? "atom.global." : "red.global.") + name] = {
        [=](Warp& warp) { update(warp, join, parts, ways, results); }, results + 2 + parts};
}

template <class T> void define_float_sums(const string& operation, const string& type) {
  for (int parts : {1, 2, 4, 8})
    for (int ways = 1; ways <= (sizeof(T) == 2 ? 2 : 1); ways++) {
      string vector = parts > 1 ? ".v" + to_string(parts) : "", packing = ways > 1 ? "x2" : "";
      define_update<T>(operation + vector + type + packing, [](T a, T b) { return T(a + b); }, parts, ways);
    }
}

template <class T> void define_integer_updates(const string& type) {
  define_update<T>("add" + type, [](T a, T b) { return a + b; });
  define_update<T>("min" + type, [](T a, T b) { return std::min(a, b); });
  define_update<T>("max" + type, [](T a, T b) { return std::max(a, b); });
}

template <class T> void define_bit_updates(const string& type) {
  define_update<T>("and" + type, [](T a, T b) { return T(a & b); });
  define_update<T>("or" + type, [](T a, T b) { return T(a | b); });
  define_update<T>("xor" + type, [](T a, T b) { return T(a ^ b); });
  define_update<T>("exch" + type, [](T, T b) { return b; });
  opcodes["atom.global.cas" + type] = {[](Warp& warp) {
    Access access = access_at(warp, 1, sizeof(T), false);
    FOR_LANES(lane, access.lanes) {
      T* at = (T*)global_at(warp, access.address[lane], sizeof(T), true);
      warp[0][lane] = std::exchange(*at, *at == T(warp[3][lane]) ? T(warp[4][lane]) : *at);
    }
    count_global(warp, access, STORE);
  }, 5};
}

inline void define_atomic_accesses() {
  define_float_sums<Half>("add.noftz", ".f16"), define_float_sums<Bfloat>("add.noftz", ".bf16");
  define_float_sums<Flushed>("add", ".f32"), define_float_sums<double>("add", ".f64");
  define_integer_updates<int32_t>(".s32"), define_integer_updates<u32>(".u32");
  define_integer_updates<int64_t>(".s64"), define_integer_updates<u64>(".u64");
  define_bit_updates<u16>(".b16"), define_bit_updates<u32>(".b32"), define_bit_updates<u64>(".b64");
  for (string order : {"fence.acq_rel", "fence.sc"})
    for (auto scope : {".cta", ".gpu", ".sys"}) opcodes[order + scope] = {[](Warp&) {}, 0};
}
