// Compiled once for each instruction set, into a namespace of its own.
#include "kernels/attention.h"
#include "kernels/delta.h"
#include "kernels/q8_cache.h"
#include "kernels/rowwise.h"
#include "kernels/scan.h"

namespace forerun::FORERUN_ISA {

extern const FormatTable kFormats;

// Constant, so that no code of an unsupported instruction set runs when the library loads.
extern constinit const Kernels kKernels = {
    .name = FORERUN_ISA_NAME,
    .formats = &kFormats,
    .caches = {{kPlainCache<F32Format>, kPlainCache<F16Format>, Q8Cache<false>::kKernels},
               {kLatentCache<F32Format>, kLatentCache<F16Format>, Q8Cache<true>::kKernels}},
    .fold_partial = fold_partial,
    .finish_partial = finish_partial,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate = rotate,
    .store_strip = store_strip,
    .silu = activate<silu>,
    .gelu = activate<gelu>,
    .gelu_tanh = activate<gelu_tanh>,
    .silu_gate = gate<gated<silu>>,
    .gelu_tanh_gate = gate<gated<gelu_tanh>>,
    .sigmoid_gate = gate<gated_by_sigmoid>,
    .clamped_gate = gate<gated_and_clamped>,
    .cap = cap,
    .convolve = convolve,
    .delta_rule = delta_rule,
    .selective_scan = selective_scan,
    .dot_product = dot_product,
    .max = max_of,
    .exp_sum = exp_sum,
};

}  // namespace forerun::FORERUN_ISA
