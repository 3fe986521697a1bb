#include "cpp/call.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace jaxdeform {
namespace {

std::string Describe(int64_t batch, const Shape& axes) {
  std::string text = "[" + std::to_string(batch);
  for (const int64_t size : axes) text += ", " + std::to_string(size);
  return text + "]";
}

// Calls f(name, position) for each of the `count` space-separated names.
template <typename F>
void ForEachName(std::string_view names, size_t count, F f) {
  size_t position = 0;
  for (; !names.empty() && position < count; ++position) {
    const size_t length = std::min(names.find(' '), names.size());
    f(names.substr(0, length), position);
    names.remove_prefix(std::min(length + 1, names.size()));
  }
  Require(names.empty() && position == count, "the buffers and their names differ in number");
}

int64_t CheckedSize(int64_t size, int64_t minimum, std::string_view name) {
  Require(size >= minimum && size <= std::numeric_limits<int32_t>::max(),
          "attribute " + std::string(name) + " is out of range");
  return size;
}

}  // namespace

void Require(bool condition, std::string_view message) {
  if (!condition) throw std::invalid_argument(std::string(message));
}

Tensor::Tensor(std::string_view name, const RawBuffer& buffer, int64_t batch_rank)
    : name_(name), array_{buffer.data, buffer.dtype, 1} {
  for (const int64_t size : buffer.shape) array_.size *= size;
  if (array_.size == 0 || batch_rank > int64_t(buffer.shape.size())) {
    throw std::invalid_argument(name_ + " is empty, or has too few axes");
  }
  batch_axes_.assign(buffer.shape.begin(), buffer.shape.begin() + batch_rank);
  for (const int64_t size : batch_axes_) batch_ *= size;
  axes_.assign(buffer.shape.begin() + batch_rank, buffer.shape.end());
}

void Tensor::Reshape(const Shape& axes) {
  int64_t rest = array_.size / batch_;
  for (const int64_t size : axes) rest = size > 0 && rest % size == 0 ? rest / size : 0;
  Require(rest == 1, "attribute " + name_ + "_axes does not fit the size of " + name_);
  axes_ = axes;
}

Array Tensor::Typed(DType dtype, int64_t batch, const Shape& axes) const {
  if (!array_) return {};
  if (array_.dtype != dtype) throw std::invalid_argument(name_ + " has the wrong dtype");
  if (batch_ != batch || axes_ != axes) {
    throw std::invalid_argument(name_ + " must have shape " + Describe(batch, axes) +
                                " with its batch flattened, got " + Describe(batch_, axes_));
  }
  return array_;
}

Array Tensor::Floats(int64_t batch, const Shape& axes) const {
  return Typed(IsFloat(array_.dtype) ? array_.dtype : DType::kFloat32, batch, axes);
}

Broadcast Tensor::BroadcastTo(const Tensor& whole) const {
  Broadcast broadcast;
  if (!array_ || batch_ == whole.batch_) return broadcast;
  Require(whole.batch_ <= UINT32_MAX, "a batch that shares data must have under 2^32 examples");
  // The Broadcast::Gap that is being built. There is none while `repeats` is 1.
  int64_t inner = whole.batch_, repeats = 1;
  const auto close_gap = [&] {
    if (repeats == 1) return;
    Require(broadcast.gap_count < Broadcast::kMaxGaps,
            name_ + " is broadcast along too many separate batch axes");
    broadcast.gaps[broadcast.gap_count++] = {Divisor(std::exchange(repeats, 1)), Divisor(inner)};
  };
  for (size_t axis = 0; axis < batch_axes_.size(); ++axis) {
    const int64_t size = whole.batch_axes_[axis];
    if (batch_axes_[axis] == 1) {
      repeats *= size;
    } else {
      Require(batch_axes_[axis] == size,
              name_ + " must have a batch shape that " + "broadcasts to that of " + whole.name_);
      close_gap();
    }
    inner /= size;
  }
  close_gap();
  return broadcast;
}

Call::Call(Target called, const std::vector<RawBuffer>& operands,
           const std::vector<RawBuffer>& results, Attributes given)
    : target(called), attributes_(std::move(given)) {
  const int64_t batch_rank = Size("batch_rank", 0);
  const auto add_operand = [&](std::string_view name, size_t i) {
    const Shape& shape = operands[i].shape;
    const size_t suffix = name.find("_as_shape");
    if (suffix != name.npos && int64_t(shape.size()) > batch_rank) {
      attributes_[std::string(name.substr(0, suffix))] =
          Shape(shape.begin() + batch_rank + 1, shape.end());
      return;
    }
    RawBuffer buffer = operands[i];
    if (const std::string squeezed = std::string(name) + "_squeezed"; Has(squeezed)) {
      for (const size_t axis : List(squeezed, 0)) {
        Require(axis <= buffer.shape.size(), "attribute " + squeezed + " is out of range");
        buffer.shape.insert(buffer.shape.begin() + axis, 1);
      }
    }
    operands_.emplace_back(name, buffer, batch_rank);
  };
  const auto add_result = [&](std::string_view name, size_t i) {
    Tensor& result = results_.emplace_back(name, results[i], batch_rank);
    if (const std::string axes = std::string(name) + "_axes"; Has(axes)) {
      result.Reshape(Attribute<Shape>(axes));
    }
  };
  // Copy the lists of names, because an "_as_shape" operand could overwrite those attributes.
  ForEachName(std::string(Attribute<std::string>("operands")), operands.size(), add_operand);
  ForEachName(std::string(Attribute<std::string>("results")), results.size(), add_result);
}

Tensor Call::Find(const std::vector<Tensor>& tensors, std::string_view name, bool required) const {
  for (const Tensor& tensor : tensors) {
    if (tensor.name() != name) continue;
    read_.push_back(&tensor);
    return tensor;
  }
  if (required) throw std::invalid_argument(std::string(name) + " is missing");
  return {};
}

void Call::RequireAllRead() const {
  for (const auto* tensors : {&operands_, &results_}) {
    for (const Tensor& tensor : *tensors) {
      if (std::find(read_.begin(), read_.end(), &tensor) != read_.end()) continue;
      throw std::invalid_argument(std::string(tensors == &operands_ ? "operand " : "result ") +
                                  tensor.name() + " is unknown to this call, or is named twice");
    }
  }
}

Tensor Call::Operand(std::string_view name) const { return Find(operands_, name, true); }
Tensor Call::Result(std::string_view name) const { return Find(results_, name, true); }
Tensor Call::OptionalOperand(std::string_view name) const { return Find(operands_, name, false); }
Tensor Call::OptionalResult(std::string_view name) const { return Find(results_, name, false); }

int64_t Call::Size(std::string_view name, int64_t minimum) const {
  const auto found = attributes_.find(name);
  if (found != attributes_.end() && std::holds_alternative<Shape>(found->second)) {
    return int32_t(Sizes(name, 1, minimum)[0]);
  }
  return CheckedSize(Attribute<int64_t>(name), minimum, name);
}

Point<uint32_t> Call::Sizes(std::string_view name, int rank, int64_t minimum) const {
  const std::vector<int32_t> list = List(name, minimum);
  Require(int(list.size()) == rank && rank <= kMaxRank,
          "attribute " + std::string(name) + " must have a number for each axis");
  Point<uint32_t> sizes;
  for (int axis = 0; axis < rank; ++axis) sizes[axis] = list[axis];
  return sizes;
}

std::vector<int32_t> Call::List(std::string_view name, int64_t minimum) const {
  std::vector<int32_t> sizes;
  for (const int64_t size : Attribute<Shape>(name)) {
    sizes.push_back(CheckedSize(size, minimum, name));
  }
  return sizes;
}

}  // namespace jaxdeform
