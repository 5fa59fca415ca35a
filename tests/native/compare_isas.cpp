// Runs a layer of each weight type on every instruction set that the CPU has, and compares the bits
// with the scalar kernels'. It needs no Python, so it also runs cross-compiled under an emulator.
#include <cstdio>
#include <numeric>
#include <random>

#include "dispatch.h"
#include "ops/ops.h"

using namespace forerun;

namespace {

constexpr int kWidth = 256, kTokens = 300;

std::shared_ptr<Matrix> random_matrix(Arena& arena, const Kernels& kernels, const FormatKernels& format, int channels,
                                      std::mt19937& random) {
  std::vector<uint8_t> bytes(size_t(channels) * kWidth / format.file_block_weights * format.file_block_bytes);
  for (uint8_t& byte : bytes) byte = uint8_t(random());
  // Any bytes will do, once the top byte of each float says that it is small.
  for (size_t block = 0; block < bytes.size(); block += format.file_block_bytes) {
    const auto shrink = [&](int offset, int exponent) {
      bytes[block + offset] = (bytes[block + offset] & 0x81) | exponent;
    };
    switch (format.type) {
      case WeightType::FP8:
        shrink(3, 0x38);
        break;
      case WeightType::F32:
        shrink(3, 0x3c);
        break;
      case WeightType::BF16:
        shrink(1, 0x3c);
        break;
      case WeightType::Q6_K:
        shrink(209, 0);
        break;
      case WeightType::Q2_K:
        shrink(81, 0x10), shrink(83, 0x10);
        break;
      case WeightType::Q3_K:
        shrink(109, 0x0c);
        break;
      case WeightType::TQ2_0:
        shrink(65, 0x20);
        break;
      case WeightType::MXFP4:
        bytes[block] = 118 + bytes[block] % 4;
        break;
      case WeightType::IQ1_M:
        shrink(55, 0x10);
        break;
      case WeightType::IQ1_S:
      case WeightType::IQ2_XXS:
      case WeightType::IQ2_XS:
      case WeightType::IQ2_S:
      case WeightType::IQ3_XXS:
      case WeightType::IQ3_S:
      case WeightType::IQ4_NL:
      case WeightType::IQ4_XS:
      case WeightType::Q4_1:
      case WeightType::Q5_1:
      case WeightType::Q4_K:
      case WeightType::Q5_K:
      case WeightType::MLX4:
      case WeightType::MLX4_G32:
      case WeightType::MLX5:
      case WeightType::MLX6:
      case WeightType::MLX8:
        shrink(1, 0x04), shrink(3, 0x08);
        break;
      default:
        shrink(1, 0x18);
    }
  }
  std::vector<uint16_t> points(format.grid_points);
  for (uint16_t& point : points) point = random() & 0x5555;
  const auto grid = std::make_shared<GridPoints>(points);
  auto matrix = std::make_shared<Matrix>(kernels, format.type, channels, kWidth, grid);
  matrix->place(arena.allocate(matrix->bytes()));
  matrix->pack(0, bytes.data(), bytes.size());
  return matrix;
}

std::vector<float> run_layer(const Kernels& kernels, const FormatKernels& format, WeightType cache_type, int threads) {
  Arena arena;
  std::mt19937 random(1);
  const auto weights = [&](int channels) {
    return ops::Projection{random_matrix(arena, kernels, format, channels, random), {}};
  };
  Program program(kernels, std::make_shared<ThreadPool>(threads));
  const Value x = ops::rms_norm(program, ops::embed(program, weights(kTokens).matrix), std::vector(kWidth, 1.f), 1e-6f);
  const auto qkv = ops::project(program, x, {weights(kWidth), weights(64), weights(64)}, {});
  const Value angles = ops::rope_angles(program, std::vector(16, 0.1f), 1);
  const Value queries = ops::rope(program, qkv[0], angles, 32, false);
  const Value attended = ops::attention(program, queries, qkv[1], qkv[2], 2, 0.2f, cache_type, 40);
  const auto gates = ops::project(program, x, {weights(4), weights(4)}, {});
  const Value chosen = ops::choose_keys(program, queries, qkv[2], gates[0], 270, cache_type);
  const Value latent = ops::add(program, ops::latent_attention(program, queries, qkv[1], 32, 0.2f, cache_type),
                                ops::sparse_attention(program, queries, qkv[1], chosen, 32, 0.2f, cache_type));
  const Value recalled =
      ops::delta_rule(program, ops::convolve(program, qkv[0], std::vector(4 * kWidth, 0.3f), {}, true), gates[0],
                      gates[1], {2, 32, {0, 1, 0, 1}, std::vector(4, -0.1f), std::vector(4, 0.5f)});
  const Value scanned = ops::selective_scan(
      program, ops::convolve(program, qkv[0], std::vector(3 * kWidth, 0.3f), std::vector(kWidth, 0.1f), false),
      gates[0], {2, 32, std::vector(4, -0.1f), std::vector(4, 0.5f), std::vector(4, 0.7f)});
  const Value mixed =
      ops::gate(program, attended, ops::concat(program, {latent, ops::add(program, recalled, scanned)}, 4), "sigmoid");
  const ops::Projection gate = weights(83);
  Value out = ops::glu(program, ops::select(program, mixed, 1), gate, weights(83), "silu");
  out = ops::layer_norm(program, out, std::vector(83, 1.5f), std::vector(83, 0.1f), 1e-5f);
  for (const char* kind : {"gelu_tanh", "clamped"}) out = ops::gate(program, out, out, kind);
  out = ops::cap(program, ops::activate(program, out, "gelu"), 30);
  program.add_output(out);
  program.finish({5, 5}, 1);

  std::vector<float> results(kTokens * out.width);
  int done = 0;
  for (int rows : {1, 2, 3, 4, 5, 11, 19, 207, 45, 3}) {
    std::vector<int32_t> tokens(rows);
    std::iota(tokens.begin(), tokens.end(), done);
    const PageTable table{done, {3, 1, 4, 0, 2}};
    program.run({{tokens, done, {table, table}, {rows}, {0, std::max(0, done - 2), std::max(0, done + rows - 2)}}}, {},
                {std::span(results).subspan(done * out.width, rows * out.width)}, threads);
    done += rows;
  }
  return results;
}

}  // namespace

int main() {
  const Kernels& scalar = kernels_named("scalar");
  int passed = 0, failed = 0;
  for (size_t i = 0; i < scalar.formats->size(); ++i) {
    const WeightType cache_type = i % 2 ? WeightType::F32 : WeightType::F16;
    const auto expected = run_layer(scalar, (*scalar.formats)[i], cache_type, 1);
    for (const Kernels* kernels : supported_kernels()) {
      if (kernels == &scalar) continue;
      const FormatKernels& format = (*kernels->formats)[i];
      bool equal = expected.back() != 0;
      // Many threads cut strips into slices, and one leaves products tall.
      for (int threads : {1, 7}) equal &= run_layer(*kernels, format, cache_type, threads) == expected;
      std::printf("%s, weight type %d: %s\n", kernels->name, int(format.type), equal ? "equal" : "DIFFERS");
      ++(equal ? passed : failed);
    }
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
