#include "os.h"

#include <sys/mman.h>
#include <unistd.h>

#include <new>
#include <utility>

#ifdef __x86_64__
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace forerun::os {
namespace {

constexpr size_t kHugePage = size_t(2) << 20;

#if defined(__x86_64__)
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }
constexpr uint64_t kFlushingMode = 0x9fc0;  // flush in and out, round to nearest, no traps
#elif defined(__aarch64__)
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
constexpr uint64_t kFlushingMode = 1 << 24;
#else
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
constexpr uint64_t kFlushingMode = 0;
#endif

}  // namespace

Region::Region(size_t bytes) : size_(bytes) {
  mapping_ = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapping_) + -reinterpret_cast<uintptr_t>(mapping_) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes, MADV_HUGEPAGE);  // a refusal only costs speed
#endif
}

Region& Region::operator=(Region&& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
  return *this;
}

Region::~Region() {
  if (mapping_) munmap(mapping_, size_ + kHugePage);
}

FlushDenormals::FlushDenormals() : saved_(float_mode()) { set_float_mode(kFlushingMode); }
FlushDenormals::~FlushDenormals() { set_float_mode(saved_); }

bool has_arm_dot_product() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  return true;  // every Apple silicon Mac has it
#else
  return false;
#endif
}

void spin_pause() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

int process_id() { return getpid(); }

}  // namespace forerun::os
