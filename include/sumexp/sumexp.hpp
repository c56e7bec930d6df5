#pragma once

#include "sumexp/cpu.hpp"
#include "sumexp/distillation.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/error.hpp"
#include "sumexp/gpu.hpp"
#include "sumexp/linear_head.hpp"
#include "sumexp/losses.hpp"
#include "sumexp/matmul.hpp"
#include "sumexp/softmax.hpp"
#include "sumexp/storage.hpp"
#include "sumexp/tensor.hpp"
