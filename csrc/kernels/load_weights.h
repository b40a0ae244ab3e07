// Helpers that load vectors of weights, scales and offsets from a matrix, as the checkpoint stores
// it.
#pragma once

#include "../simd/simd.h"

namespace tightfit {
namespace {

template <Type T>
using TypeTag = std::integral_constant<Type, T>;

template <class Body>
TF_INLINE auto with_float_type(Type type, Body body) {
  if (type == Type::bf16) return body(TypeTag<Type::bf16>{});
  if (type == Type::f16) return body(TypeTag<Type::f16>{});
  return body(TypeTag<Type::f32>{});
}

// Calls `body` with the type of the scales of a matrix of type T, as a compile-time constant.
template <Type T, class Body>
TF_INLINE auto with_scale_type(const Matrix& w, Body body) {
  if constexpr (traits_of(T).scaling == Scaling::e8m0_table) {
    return body(TypeTag<Type::e8m0>{});
  } else {
    return with_float_type(w.scale_type, body);
  }
}

// An e2m1 code is multiplied as twice its value plus 12, which is never negative.
constexpr int kE2m1Zero = 12;
constexpr Byte kE2m1[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr float kE4m3Factor = 256;

// e4m3 comes divided by kE4m3Factor, and e8m0 halved to suit kE2m1.
template <Type T>
TF_INLINE F load_floats(const Byte* from) {
  if constexpr (T == Type::e4m3) return load_e4m3(from).first;
  if constexpr (T == Type::e8m0) return (F)(load_u8(from) << 23) * 0.5f;
  if constexpr (T == Type::bf16) return load_bf16(from);
  if constexpr (T == Type::f16) return load_f16(from);
  return load<F>(from);
}

// Decode takes float weights in steps of two vectors.
constexpr Size kFloatStepColumns = 2 * kLanes;

// Loads vector 0 or 1 of a step. For bfloat16 they are the even and the odd columns, which one
// instruction widens.
template <Type T>
TF_INLINE F load_half_step(const Byte* from, int half) {
  if constexpr (T == Type::bf16)
    return (F)(half ? load<U>(from) & 0xffff0000 : load<U>(from) << 16);
  if constexpr (T == Type::e4m3) return half ? load_e4m3(from).second : load_e4m3(from).first;
  return load_floats<T>(from + half * kLanes * bits_of(T) / 8);
}

// A row's last vector may run on into the next row, but never past the matrix's `end`.
// Callers ignore, mask or multiply by zero whatever follows the row.
[[gnu::noinline, gnu::cold]] I load_last(const Byte* from, const Byte* end) {
  I words{};
  if (from < end) std::memcpy(&words, from, end - from);
  return words;
}

TF_INLINE I load_words(const Byte* from, const Byte* end) {
  return end - from >= kVectorBytes ? load<I>(from) : load_last(from, end);
}

template <Type T>
TF_INLINE F load_floats(const Byte* from, const Byte* end) {
  if (end - from >= kVectorBytes) return load_floats<T>(from);
  const I last = load_last(from, end);
  return load_floats<T>(reinterpret_cast<const Byte*>(&last));
}

// The rows of a matrix's values or codes.
struct StoredRows {
  const Byte *data, *end;
  Size stride;

  explicit StoredRows(const Matrix& w) : data(w.data), stride(w.row_bytes()) {
    end = data + w.rows * stride;
  }
  const Byte* row(Size index) const { return data + index * stride; }
};

// Loads one number from a line of scales or offsets.
TF_INLINE float load_number(Type type, const Byte* line, Size index) {
  if (type == Type::f32) return load<float>(line + 4 * index);
  if (type == Type::e8m0) return ((F)splat(line[index] << 23))[0];
  const I half = splat(std::int32_t(load<std::uint16_t>(line + 2 * index)));
  return type == Type::bf16 ? ((F)(half << 16))[0] : load_f16((const Byte*)&half)[0];
}

// Applies NVFP4's scale for the whole matrix, if there is one.
TF_INLINE F with_global_scale(const Matrix& w, F scales) {
  if (!w.global_scale) return scales;
  const float global = load<float>(w.global_scale);
  return w.global_divides ? scales / global : scales * global;
}

// The scales or offsets of an integer matrix, seen as one for every kGroup columns whatever its own
// group is.
template <Type T>
struct Scales {
  static constexpr Size kBytes = bits_of(T) / 8;
  const Matrix& w;
  const Byte *data, *end;
  Size stride, groups;
  bool shared;
  float share;

  Scales(const Matrix& w, const Byte* data)
      : w(w),
        data(data),
        end(data ? data + w.scale_bytes() : data),
        stride(w.line_bytes()),
        groups(w.columns / kGroup),
        shared(w.group != kGroup),
        share(float(kGroup) / w.group) {}

  const Byte* row(Size index) const { return data + w.line_of(index) * stride; }

  // Groups [first, first + kLanes) of a row; zero past its end, unless all are known to be
  // `inside`.
  TF_INLINE F load(const Byte* row, Size first, bool inside = false) const {
    F found;
    if (shared) {
      const I index = truncated((to_float(lane_numbers() + std::int32_t(first)) + 0.5f) * share);
      found = permute(load_floats<T>(row + index[0] * kBytes, end), index - index[0]);
    } else {
      const Byte* from = row + first * kBytes;
      found = inside ? load_floats<T>(from) : load_floats<T>(from, end);
    }
    return inside || first + kLanes <= groups ? found : keep_first(found, groups - first);
  }
};

// What a group's offset adds to each of its weights, beyond (code - zero_of(type)) * scale.
TF_INLINE F shift_of(const Matrix& w, F scales, F offsets) {
  return w.offset == Offset::steps ? scales * offsets
                                   : fma(scales, splat(float(zero_of(w.type))), offsets);
}

template <Type T>
TF_INLINE I low_nibbles(I words) {
  return T == Type::e2m1 ? look_up(kE2m1, words & 0x0f0f0f0f) : words & 0x0f0f0f0f;
}

template <Type T>
TF_INLINE I high_nibbles(I words) {
  return low_nibbles<T>(words >> 4);
}

// XOR with this turns stored 8-bit codes into what `dot_bytes` takes.
TF_INLINE I byte_flip(Type type) {
  return splat(std::int32_t((type == Type::u8) == (kByteZero == 128) ? 0 : 0x80808080));
}

}  // namespace
}  // namespace tightfit
