#pragma once

#include "sumexp/cpu.hpp"
#include "sumexp/error.hpp"
#include "sumexp/losses.hpp"
#include "sumexp/softmax.hpp"
#include "sumexp/tensor.hpp"
