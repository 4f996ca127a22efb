// sum, mean and norm along one axis of a CSR matrix.
#pragma once

#include "ops/sum.h"

namespace mxops {

// All three arrays are contiguous, and both index arrays have one dtype.
struct Csr {
  const void *row_starts, *column_of, *values;
  DType index_dtype, value_dtype;
  int64_t rows, columns, entries;
};

bool is_well_formed(const Csr& matrix);

// These need a well-formed matrix. It is canonical if each row's columns rise strictly.
bool is_canonical(const Csr& matrix);
void reduce_csr(const Csr& matrix, int axis, SumKind kind, void* result, DType result_dtype);

}  // namespace mxops
