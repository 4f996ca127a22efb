#include "cpu/engine.h"

MX_SOFTMAX_OPS(float)
MX_SOFTMAX_OPS(double)
