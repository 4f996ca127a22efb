#include "cpu/engine.h"

MX_REDUCE_OPS(float)
MX_REDUCE_OPS(double)
MX_INTEGER_OPS
