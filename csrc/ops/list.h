// Every op that the back ends compile, in groups of one source file each.
#pragma once

#include "ops/extreme.h"
#include "ops/product.h"
#include "ops/softmax.h"
#include "ops/softmax_grad.h"
#include "ops/sum.h"
#include "ops/token.h"
#include "ops/token_grad.h"

#define MX_INSTANTIATE(...) \
  template void mxops::run(const mxops::__VA_ARGS__&, const mxops::Problem&);

#define MX_SOFTMAX_OPS(A)                      \
  MX_INSTANTIATE(Softmax<A, false>)            \
  MX_INSTANTIATE(Softmax<A, true>)             \
  MX_INSTANTIATE(RowTop<A>)                    \
  MX_INSTANTIATE(SoftmaxGrad<A, false, false>) \
  MX_INSTANTIATE(SoftmaxGrad<A, false, true>)  \
  MX_INSTANTIATE(SoftmaxGrad<A, true, true>)

#define MX_TOKEN_OPS(A)               \
  MX_INSTANTIATE(Token<A, false>)     \
  MX_INSTANTIATE(Token<A, true>)      \
  MX_INSTANTIATE(TokenGrad<A, false>) \
  MX_INSTANTIATE(TokenGrad<A, true>)

#define MX_EXTREME_OPS(A)           \
  MX_INSTANTIATE(Extreme<A, false>) \
  MX_INSTANTIATE(Extreme<A, true>)

#define MX_REDUCE_OPS(A)                          \
  MX_EXTREME_OPS(A)                               \
  MX_INSTANTIATE(ExtremeGrad<A>)                  \
  MX_INSTANTIATE(Sum<A, mxops::SumKind::kSum>)    \
  MX_INSTANTIATE(Sum<A, mxops::SumKind::kNorm1>)  \
  MX_INSTANTIATE(Sum<A, mxops::SumKind::kNorm2>)  \
  MX_INSTANTIATE(Sum<A, mxops::SumKind::kNanSum>) \
  MX_INSTANTIATE(NormGrad<A>)

#define MX_PRODUCT_OPS           \
  MX_INSTANTIATE(Product<false>) \
  MX_INSTANTIATE(Product<true>)

#define MX_INTEGER_OPS    \
  MX_EXTREME_OPS(int32_t) \
  MX_EXTREME_OPS(int64_t) \
  MX_INSTANTIATE(IntSum)
