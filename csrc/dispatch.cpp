#include "dispatch.h"

#include <stdexcept>

#include "os.h"

#ifdef FORERUN_X86
#include <cpuid.h>
#endif

namespace forerun {

namespace scalar {
extern const Kernels kKernels;
}
namespace armv8 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace i8mm {
extern const TallTable kTallKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avxvnni {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
namespace amx {
extern const TallTable kTallKernels;
}

namespace {

// An instruction set's kernels, with the matrix instructions of an extension for tall products.
// It is never freed, since a daemon thread may be in a pass while the process exits.
struct Extended {
  Extended(const char* name, const Kernels& base, const TallTable& tall)
      : formats(base.formats->begin(), base.formats->end()), kernels(base) {
    for (size_t i = 0; i < formats.size(); ++i) formats[i].tall = tall[i];
    kernels.name = name;
    kernels.formats = &table;
  }

  std::vector<FormatKernels> formats;
  FormatTable table = formats;
  Kernels kernels;
};

}  // namespace

const ReadAhead kReadAhead = []() -> ReadAhead {
#ifdef FORERUN_X86
  __builtin_cpu_init();
  if (__builtin_cpu_is("amd")) {
    // Zen 5, the first with this instruction, decodes a tenth faster than with Zen 4's setting.
    if (__builtin_cpu_supports("avx512vp2intersect")) return {Hint::SingleUse, 8192};
    // Zen 4, the first with AVX-512, loses a third of its bandwidth to either of the other hints.
    if (__builtin_cpu_supports("avx512f")) return {Hint::L2, 12288};
    return {Hint::SingleUse, 6144};  // faster on Zen 3
  }
#endif
  // On Intel's cores, the single-use hint bypasses L2 and the requests that it can queue.
  return {Hint::L1, 6144};
}();

const std::vector<const Kernels*>& supported_kernels() {
  static const auto supported = [] {
    std::vector<const Kernels*> found;
#ifdef FORERUN_X86
    // The builtin also checks that the operating system saves the wide registers.
    unsigned eax, ebx, ecx, edx;
    const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    const bool has_avx2 = has_f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                            __builtin_cpu_supports("avx512vnni");
#ifdef FORERUN_EMULATE
    if (has_avx2) found.push_back(&(new Extended("amx", avxvnni::kKernels, amx::kTallKernels))->kernels);
#else
    if (has_avx512 && os::enable_amx())
      found.push_back(&(new Extended("amx", avx512::kKernels, amx::kTallKernels))->kernels);
#endif
    if (has_avx512) found.push_back(&avx512::kKernels);
#ifdef FORERUN_EMULATE
    const bool has_vnni = true;
#else
    const bool has_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
#endif
    if (has_avx2 && has_vnni) found.push_back(&avxvnni::kKernels);
    if (has_avx2) found.push_back(&avx2::kKernels);
#elif defined(FORERUN_ARM)
    if (os::has_arm_dot_product() && os::has_arm_i8mm())
      found.push_back(&(new Extended("i8mm", neon::kKernels, i8mm::kTallKernels))->kernels);
    if (os::has_arm_dot_product()) found.push_back(&neon::kKernels);
    found.push_back(&armv8::kKernels);
#endif
    found.push_back(&scalar::kKernels);
    return found;
  }();
  return supported;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels())
    if (name == kernels->name) return *kernels;
  throw std::invalid_argument("this CPU cannot run the kernels named " + name);
}

const FormatKernels& format_of(const Kernels& kernels, WeightType type) {
  for (const FormatKernels& format : *kernels.formats)
    if (format.type == type) return format;
  throw std::invalid_argument("no kernel for this weight type");
}

}  // namespace forerun
