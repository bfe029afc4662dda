// x ** 3 in bfloat16, with a backward kernel that can be told to skip its last elements.
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::BF16>;
using Result = ffi::ResultBuffer<ffi::BF16>;

static float Widened(uint16_t half) {
  uint32_t bits = uint32_t{half} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

static uint16_t Rounded(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static ffi::Error Forward(Array x, Result y) {
  for (size_t n = 0; n < x.element_count(); ++n) {
    float value = Widened(x.typed_data()[n]);
    y->typed_data()[n] = Rounded(value * value * value);
  }
  return ffi::Error::Success();
}

static ffi::Error Backward(Array x, Array g, Result dx, int64_t skipped) {
  for (size_t n = 0; n < x.element_count(); ++n) {
    float value = Widened(x.typed_data()[n]);
    float slope = n + skipped < x.element_count() ? 3 * value * value : 0;
    dx->typed_data()[n] = Rounded(slope * Widened(g.typed_data()[n]));
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(Cube, Forward, ffi::Ffi::Bind().Arg<Array>().Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    CubeBackward, Backward,
    ffi::Ffi::Bind().Arg<Array>().Arg<Array>().Ret<Array>().Attr<int64_t>("skipped"));
