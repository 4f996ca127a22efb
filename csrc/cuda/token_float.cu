#include "cuda/engine.h"

MX_TOKEN_OPS(float)
