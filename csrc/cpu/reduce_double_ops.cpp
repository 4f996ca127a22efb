#include "cpu/engine.h"

MX_REDUCE_OPS(double)
MX_PRODUCT_OPS
