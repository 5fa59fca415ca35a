// Intel's AMX: eight tiles of up to 16 rows of 64 bytes, and their products.
//
// This is assembly because GCC 12's intrinsics do not tell the compiler that a tile load reads memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace forerun::FORERUN_ISA {

// As ldtilecfg reads it.
struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifndef FORERUN_EMULATE

inline void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" : : "m"(shapes)); }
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

static thread_local TileShapes tile_shapes;
static thread_local uint8_t tiles[8][16][64];

inline void configure_tiles(const TileShapes& shapes) { tile_shapes = shapes; }
inline void release_tiles() { tile_shapes = {}; }

template <int Tile>
void zero_tile() {
  std::memset(tiles[Tile], 0, sizeof tiles[Tile]);
}

template <int Tile>
void load_tile(const void* first, size_t stride) {
  for (int row = 0; row < tile_shapes.rows[Tile]; ++row)
    std::memcpy(tiles[Tile][row], (const uint8_t*)first + row * stride, tile_shapes.row_bytes[Tile]);
}

template <int Tile>
void store_tile(void* first, size_t stride) {
  for (int row = 0; row < tile_shapes.rows[Tile]; ++row)
    std::memcpy((uint8_t*)first + row * stride, tiles[Tile][row], tile_shapes.row_bytes[Tile]);
}

template <int Sums, int Rows, int Weights, bool SignedWeights>
[[gnu::noinline]] void add_tile_product() {
  for (int row = 0; row < tile_shapes.rows[Sums]; ++row) {
    int32_t sums[16];
    std::memcpy(sums, tiles[Sums][row], sizeof sums);
    for (int k = 0; k < tile_shapes.row_bytes[Rows]; ++k)
      for (int lane = 0; lane < 16; ++lane) {
        const uint8_t weight = tiles[Weights][k / 4][4 * lane + k % 4];
        sums[lane] += int8_t(tiles[Rows][row][k]) * (SignedWeights ? int8_t(weight) : weight);
      }
    std::memcpy(tiles[Sums][row], sums, sizeof sums);
  }
}

#endif

}  // namespace forerun::FORERUN_ISA
