// Bare loops that find what the machine allows. limits.py compiles this for the instruction set in use.
#include <chrono>
#include <thread>
#include <vector>

#include "kernels/vector.h"

using namespace forerun;
using namespace forerun::FORERUN_ISA;

namespace {

template <class Body>
double seconds_on(int threads, const Body& body) {
  const auto started = std::chrono::steady_clock::now();
  std::vector<std::thread> workers;
  for (int thread = 0; thread < threads; ++thread) workers.emplace_back(body, thread);
  for (std::thread& worker : workers) worker.join();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
}

// Keeps the compiler from dropping the work behind a result.
template <class T>
void use(const T& result) {
  const T copy = result;
  asm volatile("" : : "m"(copy));
}

template <int Streams>
void read(const uint8_t* memory, size_t bytes, Prefetch ahead) {
  I32 total = splat_bits(0);
  ahead.stream_stride = bytes / Streams / kLineBytes * kLineBytes;
  for (size_t at = 0; at < ahead.stream_stride; at += kLineBytes, ahead.next += kLineBytes) {
    if (ahead.step) ahead.request<Streams, 1>();
    UNROLLED (int stream = 0; stream < Streams; ++stream)
      total = total | load_bits(memory + stream * ahead.stream_stride + at);
  }
  use(total);
}

}  // namespace

// Bytes per second. Each thread reads its share as `streams` distant runs, and prefetches `distance` bytes ahead.
extern "C" double bandwidth(int threads, const uint8_t* memory, size_t bytes, int streams, size_t distance, Hint hint) {
  const size_t share = bytes / threads / kLineBytes * kLineBytes;
  return double(share) * threads / seconds_on(threads, [&](int thread) {
           const uint8_t* own = memory + thread * share;
           with_constant<8>(streams, [&](auto n) { read<n>(own, share, {own + distance, distance, 0, hint}); });
         });
}

// Products of a 4-bit weight and an 8-bit activation per second, with no scales and everything in L1.
extern "C" double integer_peak(int threads, long turns) {
  constexpr int kSums = kWideTile.rows * kWideTile.panels;
  return double(threads) * turns * kSums * kBlock * kLanes / seconds_on(threads, [&](int) {
           alignas(kLineBytes) uint8_t weights[8][kWideTile.panels][kLineBytes] = {};
           int8_t x[kWideTile.rows][kBlock] = {};
           const int32_t zero = 0;
           for (long turn = 0; turn < turns; ++turn) {
             asm volatile("" : "+m"(weights), "+m"(x));
             Dot<4, 8> dots[kWideTile.rows][kWideTile.panels];
             // By index: a loop over the array's elements would keep it in memory.
             UNROLLED (int r = 0; r < kWideTile.rows; ++r)
               UNROLLED (int p = 0; p < kWideTile.panels; ++p) dots[r][p].start(zero);
             UNROLLED (int quad = 0; quad < 8; ++quad)
               UNROLLED (int r = 0; r < kWideTile.rows; ++r)
                 UNROLLED (int p = 0; p < kWideTile.panels; ++p)
                   dots[r][p].add(quad, load_bits(weights[quad][p]), x[r] + 4 * quad);
             UNROLLED (int r = 0; r < kWideTile.rows; ++r)
               UNROLLED (int p = 0; p < kWideTile.panels; ++p) use(dots[r][p].finish());
           }
         });
}

// Float multiply-adds per second, in registers.
extern "C" double float_peak(int threads, long turns) {
  constexpr int kSums = kFloatTileVectors < 16 ? kFloatTileVectors + 2 : 16;
  return double(threads) * turns * kSums * kLanes / seconds_on(threads, [&](int thread) {
           const F32 factor = splat(1.f / float(2 + thread));
           float starts[kSums][kLanes] = {};
           asm volatile("" : "+m"(starts));  // registers that are known to be equal would be computed once
           F32 sums[kSums];
           UNROLLED (int i = 0; i < kSums; ++i) sums[i] = load(starts[i]);
           for (long turn = 0; turn < turns; ++turn)
             UNROLLED (F32& sum : sums) sum = fma(sum, factor, factor);
           UNROLLED (F32& sum : sums) use(sum);
         });
}
