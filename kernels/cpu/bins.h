// The binned scatter: it scales to any number of threads, and touches only the rows it updates.
//
// Each task lists its updates and sorts the list into bins by row. Then each bin goes to one
// thread, which applies that bin's updates from all of the lists in order. A row thus receives its
// updates in sample order, as it would from a single thread, so the result is bitwise identical.
#pragma once

#include "kernels/cpu/entries.h"
#include "kernels/cpu/plan.h"

namespace jaxdeform::cpu::JAXDEFORM_ISA {

// rows[row] += coefficient * vectors[vector]
template <typename A>
struct Update {
  uint32_t row, vector;
  A coefficient;
};

// The updates of one task, in the order in which Products would add them.
template <typename A>
class List {
 public:
  // Maps the entries of one head of a tile to row and vector indices.
  struct Numbering {
    uint32_t first_row, row_stride;
    const uint32_t* of_query;  // The index of each query's first vector.
    uint32_t vector_stride;
  };

  List(int64_t capacity, VectorPer vector_per) : capacity_(capacity), vector_per_(vector_per) {}

  void Add(const Entries<A>& entries, int64_t head, const Numbering& numbering);
  void Clear() { size_ = 0; }

  const Update<A>* begin() const { return updates_.data(); }
  const Update<A>* end() const { return updates_.data() + size_; }

 private:
  const int64_t capacity_;
  const VectorPer vector_per_;
  int64_t size_ = 0;
  Buffer<Update<A>> updates_;
};

template <typename A>
class Bins {
 public:
  Bins(const Binning& binning, int64_t rows, int64_t channels, int threads);

  int64_t count() const { return count_; }
  // The number of rows per bin, if bins are ranges of rows.
  int64_t rows() const { return int64_t{1} << shift_; }

  // Sorts `updates` by bin, stores them as list number `list`, and clears `updates`.
  void Sort(int64_t list, List<A>& updates);

  // Vector v starts at element `v * vector_stride`, and row r at `(r - first_row) * row_stride`.
  struct Operands {
    Array vectors;
    int64_t vector_stride;
    A* sums;
    int64_t first_row, row_stride;
  };
  // Applies the updates that the first `lists` lists hold for `bin`.
  void Add(int64_t bin, int64_t lists, const Operands& operands) const;

 private:
  const int64_t capacity_, channels_;
  int64_t count_, table_stride_;
  // bin = uint32_t((row >> shift_) * factor_) >> drop_
  int shift_ = 0, drop_ = 0;
  uint32_t factor_ = 1;
  Buffer<Update<A>> updates_;  // [lists][capacity]
  Buffer<int64_t> starts_;     // [lists][count + 1]
};

}  // namespace jaxdeform::cpu::JAXDEFORM_ISA
