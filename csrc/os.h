// Everything that differs between operating systems and processors, outside the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace forerun::os {

// Zeroed address space that takes memory only where it is touched, in huge pages if it can.
class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes);  // throws std::bad_alloc
  Region(const Region&) = delete;
  Region& operator=(Region&& other) noexcept;
  ~Region();

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // Deals its pages out to these NUMA nodes in turn, unless the user has set a policy, as with numactl.
  void interleave(std::span<const int> nodes) const;

 private:
  void* mapping_ = nullptr;
  uint8_t* data_ = nullptr;
  size_t size_ = 0;
};

// Flushes denormals to zero on this thread while it lives. Every thread must compute in the same
// mode, whatever other libraries have set, and denormals are slow.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t saved_ = 0;
};

bool has_arm_dot_product();
bool has_arm_i8mm();
// Whether the CPU has AMX for bytes, and the system lets this process use it.
bool enable_amx();
void spin_pause();
int process_id();

}  // namespace forerun::os
