// A custom call's operands, results and attributes, checked as they are read.
//
// All targets share one convention. The attributes "operands" and "results" name the buffers, in
// order and separated by spaces, so any may be left out. The first "batch_rank" axes of every
// buffer are the batch. Whatever does not fit throws std::invalid_argument: Python has checked the
// same things, but anyone can make a custom call, and memory safety must not rest on them.
//
// Sizes that are symbolic when a program is exported cannot be an attribute. They come as the shape
// of an empty operand, [batch..., 0, sizes...], whose name is the attribute's with "_as_shape".
#pragma once

#include <array>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/array.h"
#include "kernels/broadcast.h"
#include "kernels/geometry.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdeform {

namespace ffi = xla::ffi;

// Python refuses a module of another revision than its own, in jaxdeform/_core/backends.py. Raise
// both whenever it comes to rely on something new: a target, an operand or a corrected result.
constexpr int kRevision = 5;

using Shape = std::vector<int64_t>;

void Require(bool condition, std::string_view message);

// A named buffer. One that the call leaves out gives absent Arrays.
class Tensor {
 public:
  Tensor() = default;
  Tensor(std::string_view name, const ffi::AnyBuffer& buffer, int64_t batch_rank);

  explicit operator bool() const { return bool(array_); }
  std::string_view name() const { return name_; }
  int64_t batch() const { return batch_; }
  const Array& unchecked() const { return array_; }

  // The axes after the batch.
  template <size_t kRank>
  std::array<int64_t, kRank> Axes() const {
    Require(axes_.size() == kRank, std::string(name_) + " has the wrong number of axes");
    std::array<int64_t, kRank> axes = {};
    std::copy_n(axes_.begin(), kRank, axes.begin());
    return axes;
  }

  Array Typed(DType dtype, int64_t batch, const Shape& axes) const;
  Array Floats(int64_t batch, const Shape& axes) const;

  // How this buffer's examples serve the batch of `whole`. Throws unless they broadcast to it.
  Broadcast BroadcastTo(const Tensor& whole) const;

 private:
  std::string_view name_;
  Array array_;
  int64_t batch_ = 1;
  Shape batch_axes_, axes_;
};

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  // The first two throw if the buffer is left out.
  Tensor Operand(std::string_view name) const;
  Tensor Result(std::string_view name) const;
  Tensor OptionalOperand(std::string_view name) const;
  Tensor OptionalResult(std::string_view name) const;

  const std::vector<Tensor>& operands() const { return operands_; }
  const std::vector<Tensor>& results() const { return results_; }

  // Throws if any buffer has not been asked for. Handlers call it before they run a kernel.
  void RequireAllRead() const;

  bool HasAttribute(std::string_view name) const { return attributes_.contains(name); }

  template <typename T>
  T Attribute(std::string_view name) const {
    const ffi::ErrorOr<T> value = attributes_.get<T>(name);
    Require(value.has_value(), "attribute " + std::string(name) + " is missing or mistyped");
    return *value;
  }

  // Integer attributes, each at least `minimum` and below 2^31.
  int64_t Size(std::string_view name, int64_t minimum = 1) const;
  Point<uint32_t> Sizes(std::string_view name, int rank, int64_t minimum = 1) const;
  std::vector<int32_t> List(std::string_view name, int64_t minimum = 1) const;

 private:
  Tensor Find(const std::vector<Tensor>& tensors, std::string_view name, bool required) const;

  ffi::Dictionary attributes_;
  std::vector<Tensor> operands_, results_;
  std::map<std::string_view, Shape> lists_;  // By the name of the attribute that each stands for.
  mutable std::vector<const Tensor*> read_;
};

// Runs body(call), and turns what it throws into an error for XLA to raise.
template <typename Body>
ffi::Error Guarded(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, Body body) {
  try {
    body(Call(operands, results, attributes));
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jaxdeform: ") + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "jaxdeform: out of memory for working buffers"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jaxdeform: ") + error.what());
  }
}

}  // namespace jaxdeform
