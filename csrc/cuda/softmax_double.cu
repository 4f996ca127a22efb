#include "cuda/engine.h"

MX_SOFTMAX_OPS(double)
