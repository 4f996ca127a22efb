#include "cpu/engine.h"

MX_REDUCE_OPS(float)
MX_INTEGER_OPS
