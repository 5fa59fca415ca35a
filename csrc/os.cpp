#include "os.h"

#include <new>
#include <utility>

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/syscall.h>
#endif

#ifdef __x86_64__
#include <cpuid.h>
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

#ifdef _WIN32
void* map(size_t bytes) { return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
void unmap(void* mapping, size_t) { VirtualFree(mapping, 0, MEM_RELEASE); }
#else
void* map(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  return mapping == MAP_FAILED ? nullptr : mapping;
}
void unmap(void* mapping, size_t bytes) { munmap(mapping, bytes); }
#endif

}  // namespace

Region::Region(size_t bytes) : mapping_(map(bytes + kHugePage)), size_(bytes) {
  if (!mapping_) throw std::bad_alloc();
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
  if (mapping_) unmap(mapping_, size_ + kHugePage);
}

void Region::interleave([[maybe_unused]] std::span<const int> nodes) const {
#ifdef __linux__
  constexpr int kDefault = 0, kInterleave = 3, kMostNodes = 1024, kWordBits = 64;
  int policy = kDefault;
  if (nodes.empty() || syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L) != 0 || policy != kDefault) return;
  uint64_t mask[kMostNodes / kWordBits] = {};
  for (int node : nodes)
    if (node >= 0 && node < kMostNodes) mask[node / kWordBits] |= uint64_t(1) << node % kWordBits;
  syscall(SYS_mbind, data_, size_, long(kInterleave), mask, kMostNodes + 1L, 0L);  // a refusal only costs speed
#endif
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

bool has_arm_i8mm() {
#if defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kI8mm = 1 << 13;  // older headers have no name for it
  return getauxval(AT_HWCAP2) & kI8mm;
#elif defined(__aarch64__) && defined(__APPLE__)
  int has = 0;
  size_t bytes = sizeof has;
  return sysctlbyname("hw.optional.arm.FEAT_I8MM", &has, &bytes, nullptr, 0) == 0 && has;
#else
  return false;
#endif
}

bool enable_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned kTilesAndBytes = 3u << 24;
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kTilesAndBytes) == kTilesAndBytes &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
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

int process_id() {
#ifdef _WIN32
  return int(GetCurrentProcessId());
#else
  return getpid();
#endif
}

}  // namespace forerun::os
