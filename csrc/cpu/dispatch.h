// The builds of the CPU kernels, widest vectors first.
#pragma once

#include <vector>

#include "common/kernels.h"

namespace fastcaps::cpu {

std::vector<const Kernels*> built();

// Those that this processor can run; never empty.
std::vector<const Kernels*> supported();

}  // namespace fastcaps::cpu
