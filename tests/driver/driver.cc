// Runs one custom call without XLA: driver OP VERSION THREADS < call > results.
//
// The call is a list of items, each a line "kind name dtype rank sizes..." and then its bytes,
// which results lack. The kinds are operand, result, scalar, array and string; dtypes are XLA's
// numbers; attributes are sorted by name. The instruction set and the number of helper threads go
// to stderr.
#include <deque>
#include <iostream>
#include <numeric>
#include <thread>

#include "cpp/cpu_calls.h"

namespace jaxdeform::cpu {
namespace {

struct Item {
  std::string kind, name;
  std::vector<int64_t> sizes;
  std::vector<char> bytes;
  // The views of it that XLA would pass.
  XLA_FFI_ByteSpan key, string;
  XLA_FFI_Buffer buffer;
  XLA_FFI_Scalar scalar;
  XLA_FFI_Array array;

  bool Read() {
    int number, rank;
    if (!(std::cin >> kind >> name >> number >> rank)) return false;
    sizes.resize(rank);
    for (int64_t& size : sizes) std::cin >> size;
    std::cin.ignore();
    const size_t count = std::reduce(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
    bytes.assign(count * ffi::ByteWidth(ffi::DataType(number)), -1);  // NaN, if left unwritten.
    if (kind != "result") std::cin.read(bytes.data(), bytes.size());
    const auto dtype = XLA_FFI_DataType(number);
    key = {name.data(), name.size()};
    string = {bytes.data(), count};
    buffer = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, dtype, bytes.data(), rank, sizes.data()};
    scalar = {dtype, bytes.data()};
    array = {dtype, count, bytes.data()};
    return true;
  }
};

void Run(std::string_view op, int version, int thread_count) {
  std::deque<Item> items;
  std::vector<void*> operands, results, attributes;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<XLA_FFI_AttrType> types;
  while (items.emplace_back().Read()) {
    Item& item = items.back();
    const auto add_attribute = [&](XLA_FFI_AttrType type, void* view) {
      names.push_back(&item.key);
      types.push_back(type);
      attributes.push_back(view);
    };
    if (item.kind == "operand") operands.push_back(&item.buffer);
    if (item.kind == "result") results.push_back(&item.buffer);
    if (item.kind == "scalar") add_attribute(XLA_FFI_AttrType_SCALAR, &item.scalar);
    if (item.kind == "array") add_attribute(XLA_FFI_AttrType_ARRAY, &item.array);
    if (item.kind == "string") add_attribute(XLA_FFI_AttrType_STRING, &item.string);
  }
  std::vector<XLA_FFI_ArgType> operand_types(operands.size(), XLA_FFI_ArgType_BUFFER);
  std::vector<XLA_FFI_RetType> result_types(results.size(), XLA_FFI_RetType_BUFFER);
  const XLA_FFI_Args args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(operands.size()),
                             operand_types.data(), operands.data()};
  const XLA_FFI_Rets rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(results.size()),
                             result_types.data(), results.data()};
  const XLA_FFI_Attrs attrs = {
      XLA_FFI_Attrs_STRUCT_SIZE, nullptr, int64_t(attributes.size()), types.data(), names.data(),
      attributes.data()};
  const Call call(ffi::RemainingArgs(&args, 0), ffi::RemainingRets(&rets, 0),
                  ffi::Dictionary(&attrs));

  // Helpers are joined only at the end, so that some outlive their loops, as on a busy pool.
  std::vector<std::thread> helpers;
  const Threads threads(thread_count, [&](auto task) { helpers.emplace_back(std::move(task)); });
  ForEachRunner([&](std::string_view name, int runner_version, auto runner) {
    if (name == op && runner_version == version) runner.value(threads, call);
  });
  for (const Item& item : items) {
    if (item.kind == "result") std::cout.write(item.bytes.data(), item.bytes.size());
  }
  for (std::thread& helper : helpers) helper.join();
  std::cerr << kSupported[chosen]->name << " " << helpers.size();
}

}  // namespace
}  // namespace jaxdeform::cpu

int main(int, char** arguments) {
  jaxdeform::cpu::Run(arguments[1], std::stoi(arguments[2]), std::stoi(arguments[3]));
}
