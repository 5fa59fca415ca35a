// Intel's AMX: eight tiles of up to 16 rows of 64 bytes, and their products.
//
// This is assembly because GCC 12's intrinsics do not tell the compiler that a tile load reads memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace forerun::FORERUN_ISA {

inline constexpr int kTiles = 8, kTileRows = 16, kTileRowBytes = 64;

#ifndef FORERUN_EMULATE

// Makes every tile as large as it can be.
inline void configure_tiles() {
  struct Shapes {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  static constexpr Shapes kShapes = [] {
    Shapes shapes;
    for (int tile = 0; tile < kTiles; ++tile) {
      shapes.rows[tile] = kTileRows;
      shapes.row_bytes[tile] = kTileRowBytes;
    }
    return shapes;
  }();
  asm volatile("ldtilecfg %0" : : "m"(kShapes));
}

inline void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
void load_tile(const void* first, size_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(first), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void store_tile(void* first, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(first), "r"(stride), "i"(Tile) : "memory");
}

// Sums += rows of signed bytes, times weights that have a line for each quad.
template <int Sums, int Rows, int Weights, bool SignedWeights>
void add_tile_product() {
  if constexpr (SignedWeights) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Weights));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Rows), "i"(Weights));
  }
}

#else  // The same in plain C++, so that the kernels can be tested on any CPU with AVX2.

static thread_local uint8_t tiles[kTiles][kTileRows][kTileRowBytes];

inline void configure_tiles() {}
inline void release_tiles() {}

template <int Tile>
void zero_tile() {
  std::memset(tiles[Tile], 0, sizeof tiles[Tile]);
}

template <int Tile>
void load_tile(const void* first, size_t stride) {
  for (int row = 0; row < kTileRows; ++row)
    std::memcpy(tiles[Tile][row], (const uint8_t*)first + row * stride, kTileRowBytes);
}

template <int Tile>
void store_tile(void* first, size_t stride) {
  for (int row = 0; row < kTileRows; ++row)
    std::memcpy((uint8_t*)first + row * stride, tiles[Tile][row], kTileRowBytes);
}

template <int Sums, int Rows, int Weights, bool SignedWeights>
[[gnu::noinline]] void add_tile_product() {
  for (int row = 0; row < kTileRows; ++row) {
    int32_t sums[16];
    std::memcpy(sums, tiles[Sums][row], sizeof sums);
    for (int k = 0; k < kTileRowBytes; ++k)
      for (int lane = 0; lane < 16; ++lane) {
        const uint8_t weight = tiles[Weights][k / 4][4 * lane + k % 4];
        sums[lane] += int8_t(tiles[Rows][row][k]) * (SignedWeights ? int8_t(weight) : weight);
      }
    std::memcpy(tiles[Sums][row], sums, sizeof sums);
  }
}

#endif

}  // namespace forerun::FORERUN_ISA
