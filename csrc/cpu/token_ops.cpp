#include "cpu/engine.h"

MX_TOKEN_OPS(float)
MX_TOKEN_OPS(double)
