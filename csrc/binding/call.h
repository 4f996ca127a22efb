// One launch of an op: checks each operand against the input, and plans the layout. The Python
// functions give the helpful errors; these checks keep a raw torch.ops call within bounds.
#pragma once

#include "binding/tensor.h"
#include "ops/op.h"

namespace mxops {

// Rows that are longer need 64-bit positions, and so 64-bit lanes.
inline constexpr int64_t kLongestNarrowRow = (int64_t{1} << 31) - (1 << 20);

class Call {
 public:
  // `dims` is the bit set of reduced axes.
  Call(const TensorView& x, uint64_t dims, double fill = 0) : input(x), scope_(x.device) {
    MX_REQUIRE(x.rank() >= 64 || dims >> std::max(x.rank(), 1) == 0, "a dim is out of range");
    layout_.rank = x.rank();
    layout_.reduced = dims;
    layout_.size = x.size.data();
    problem_.bound = 0;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (layout_.is_reduced(axis)) row_size *= x.size[axis];
    }
    bind(kInput, x, fill);
  }

  static uint64_t one_axis(int64_t dim) {
    MX_REQUIRE(dim >= 0 && dim < kMaxRank, "dim is out of range");
    return uint64_t{1} << dim;
  }

  // An operand that broadcasts to the input.
  void bind(Slot slot, const TensorView& view, double fill = 0) {
    const int missing = input.rank() - view.rank();
    MX_REQUIRE(missing >= 0, "an operand has more dims than the input");
    attach(slot, view, fill,
           [&](int axis) { return view.broadcast_stride(axis - missing, input.size[axis]); });
  }

  // An operand with one value a row: the reduced axes are absent or of size 1. With `planes`, its
  // first axis has that size and is not the input's.
  void bind_rows(Slot slot, const TensorView& view, int planes = 0) {
    int next = planes > 0;
    const int rank = view.rank() - next, kept = input.rank() - reduced_rank();
    MX_REQUIRE(rank == 0 || rank == kept || rank == input.rank(),
               "a per-row operand has the wrong rank");
    MX_REQUIRE(!planes || view.size[0] == planes, "the saved statistics have the wrong shape");
    attach(slot, view, 0, [&](int axis) -> int64_t {
      const bool reduced = layout_.is_reduced(axis);
      if (rank == 0 || (reduced && rank == kept)) return 0;
      return view.broadcast_stride(next++, reduced ? 1 : input.size[axis]);
    });
    problem_.operand[slot].plane = planes ? view.stride[0] : 0;
  }

  // An operand with one value for each position along the reduced axis.
  void bind_positions(Slot slot, const TensorView& view) {
    MX_REQUIRE(view.rank() == 1, "weight must have one dim");
    const int64_t stride = view.broadcast_stride(0, row_size);
    attach(slot, view, 0, [&](int axis) { return layout_.is_reduced(axis) ? stride : 0; });
  }

  // Gives each element its index among its row's, in row-major order.
  void number_positions() {
    problem_.bound |= 1 << kPosition;
    int64_t step = 1;
    for (int axis = input.rank() - 1; axis >= 0; --axis) {
      layout_.stride[kPosition][axis] = layout_.is_reduced(axis) ? step : 0;
      if (layout_.is_reduced(axis)) step *= input.size[axis];
    }
  }

  Tensor new_output(ScalarType type, double fill = 0) {
    Tensor result = allocate_like(input, type);
    bind(kOutput, TensorView(result), fill);
    return result;
  }

  Tensor new_rows(Slot slot, ScalarType type, bool keepdim = false, int planes = 0) {
    int64_t size[kMaxRank + 1] = {planes};
    size_t rank = planes > 0;
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (!layout_.is_reduced(axis))
        size[rank++] = input.size[axis];
      else if (keepdim)
        size[rank++] = 1;
    }
    Tensor result = allocate(input.device, type, {size, rank});
    bind_rows(slot, TensorView(result), planes);
    return result;
  }

  // Stands in for a result that was not asked for.
  Tensor new_placeholder(ScalarType type) const {
    const int64_t size[] = {0};
    return allocate(input.device, type, size);
  }

  // Whether float32 lanes would lose what an operand holds.
  bool has_double() const { return has_double_; }

  template <class AnOp>
  void run(const AnOp& op) {
    plan_axes(layout_, problem_);
    mxops::run(op, problem_);
  }

  const TensorView input;
  int64_t row_size = 1;

 private:
  int reduced_rank() const { return input.rank() ? __builtin_popcountll(layout_.reduced) : 0; }

  template <class StrideOf>
  void attach(Slot slot, const TensorView& view, double fill, StrideOf stride_of) {
    MX_REQUIRE(view.device == input.device, "the tensors must be on one device");
    for (int axis = 0; axis < input.rank(); ++axis) layout_.stride[slot][axis] = stride_of(axis);
    Operand& operand = problem_.operand[slot];
    operand.data = view.data;
    operand.dtype = view.dtype;
    operand.fill = fill;
    operand.plane = 0;
    problem_.bound |= 1 << slot;
    // Class weights and incoming gradients need no more precision than the input has.
    has_double_ |= view.dtype == DType::kDouble && slot != kSecond;
  }

  DeviceScope scope_;
  Layout layout_;
  Problem problem_;
  bool has_double_ = false;
};

// Calls f(A{}) with the float type to compute in.
template <class F>
void with_float_type(bool wide, F f) {
  wide ? f(double{}) : f(float{});
}

inline ScalarType float_type(bool wide) { return wide ? ScalarType::Double : ScalarType::Float; }

inline void require_floating(DType dtype) {
  MX_REQUIRE(is_floating(dtype), "a floating dtype is needed");
}

}  // namespace mxops
