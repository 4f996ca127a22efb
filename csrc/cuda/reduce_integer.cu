#include "cuda/engine.h"

MX_INTEGER_OPS
