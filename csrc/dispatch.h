#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace forerun {

// The kernels that this CPU can run, fastest first.
const std::vector<const Kernels*>& supported_kernels();

const Kernels& kernels_named(const std::string& name);

const FormatKernels& format_of(const Kernels& kernels, WeightType type);

}  // namespace forerun
