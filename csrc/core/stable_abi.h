// Include before any torch header, in files that call torch. One binary then serves torch 2.11 and
// every later release. The kernel files cannot include it: at::vec refuses the macro.
#pragma once

#define TORCH_TARGET_VERSION 0x020b000000000000

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
