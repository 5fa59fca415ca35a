#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "dispatch.h"
#include "ops/ops.h"
#include "sampler.h"
#include "suffix_index.h"

namespace nb = nanobind;
using namespace forerun;

namespace {

template <class T>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::span<T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

std::span<const uint8_t> span_of(const nb::bytes& bytes) {
  return {static_cast<const uint8_t*>(bytes.data()), bytes.size()};
}

nb::bytes bytes_of(std::span<const uint8_t> memory) { return nb::bytes(memory.data(), memory.size()); }

void fill(std::span<uint8_t> to, std::span<const uint8_t> from) {
  require(to.size() == from.size() && to.data() != from.data(), "a copy is out of range");
  std::ranges::copy(from, to.begin());
}

std::vector<float> copy_of(const Array<const float>& array) { return {array.data(), array.data() + array.size()}; }

void bind_weights(nb::module_& m) {
  nb::class_<Arena>(m, "Arena").def(nb::init<std::vector<int>>());
  nb::class_<GridPoints>(m, "GridPoints").def(nb::init<std::vector<uint16_t>>());
  nb::class_<Matrix>(m, "Matrix")
      .def(
          "__init__",
          [](Matrix* self, const std::string& isa, int type, int channels, int columns,
             std::shared_ptr<GridPoints> grid) {
            new (self) Matrix(kernels_named(isa), WeightType(type), channels, columns, std::move(grid));
          },
          nb::arg("isa"), nb::arg("type"), nb::arg("channels"), nb::arg("columns"), nb::arg("grid").none() = nb::none())
      .def_prop_ro("nbytes", &Matrix::bytes)
      .def("allocate", [](Matrix& self, Arena& arena) { self.place(arena.allocate(self.bytes())); })
      .def("release", [](Matrix& self) { self.place(nullptr); })
      .def("place",
           [](Matrix& self, const Array<const uint8_t>& memory) {
             require(memory.size() == self.bytes(), "the memory does not fit the matrix");
             self.place({const_cast<uint8_t*>(memory.data()), [keep = memory](uint8_t*) {}});
           })
      .def(
          "pack",
          [](Matrix& self, int first, const Array<const uint8_t>& rows) { self.pack(first, rows.data(), rows.size()); },
          WithoutGil());
  m.def(
      "quantize",
      [](int type, const Array<const float>& weights, const Array<uint8_t>& out) {
        const FormatKernels& format = format_of(*supported_kernels().front(), WeightType(type));
        const size_t blocks = weights.size() / format.file_block_weights;
        require(format.quantize && weights.size() % format.file_block_weights == 0 &&
                    out.size() == blocks * format.file_block_bytes,
                "the arrays do not hold the same whole blocks of a type that can be written");
        require(format.quantize(weights.data(), blocks, out.data()), "a weight is NaN or infinite");
      },
      WithoutGil());
}

void bind_program(nb::module_& m) {
  nb::class_<Stage>(m, "Stage")
      .def_ro("serial", &Stage::serial)
      .def_ro("nbytes", &Stage::bytes)
      .def_ro("tasks", &Stage::tasks);
  nb::class_<ThreadPool>(m, "ThreadPool")
      .def(nb::init<int>())
      .def(
          "start_trace",
          [](ThreadPool& self) {
            const std::lock_guard lock(self.owner());
            self.start_trace();
          },
          WithoutGil())
      .def(
          "finish_trace",
          [](ThreadPool& self) {
            const std::lock_guard lock(self.owner());
            return self.finish_trace();
          },
          WithoutGil());
  nb::class_<Value>(m, "Value").def_ro("width", &Value::width);
  nb::class_<Segment>(m, "Segment")
      .def(
          "__init__",
          [](Segment* self, std::vector<int32_t> tokens, int position,
             std::vector<std::pair<int, std::vector<int32_t>>> pairs, std::vector<int> wanted, std::array<int, 3> state,
             const nb::bytes& shortlist, int renumbered, const Array<float>& queries) {
            std::vector<PageTable> tables;
            for (auto& [cached, pages] : pairs) tables.push_back({cached, std::move(pages)});
            new (self) Segment{std::move(tokens),
                               position,
                               std::move(tables),
                               std::move(wanted),
                               {state[0], state[1], state[2]},
                               {span_of(shortlist).begin(), span_of(shortlist).end()},
                               renumbered,
                               span_of(queries)};
          },
          nb::keep_alive<1, 9>());
  nb::class_<ops::DeltaRule>(m, "DeltaRule")
      .def(nb::init<int, int, std::vector<int>, std::vector<float>, std::vector<float>>());
  nb::class_<ops::SelectiveScan>(m, "SelectiveScan")
      .def(nb::init<int, int, std::vector<float>, std::vector<float>, std::vector<float>>());
  nb::class_<ops::Projection>(m, "Projection")
      .def("__init__", [](ops::Projection* self, std::shared_ptr<Matrix> matrix, const Array<const float>& bias) {
        new (self) ops::Projection{std::move(matrix), copy_of(bias)};
      });
  nb::class_<ops::Expert>(m, "Expert")
      .def("__init__", [](ops::Expert* self, ops::Projection gate, ops::Projection up, ops::Projection down) {
        new (self) ops::Expert{std::move(gate), std::move(up), std::move(down)};
      });
  nb::class_<ops::Routing>(m, "Routing")
      .def(nb::init<int, bool, bool, float, int, int, std::vector<float>, std::vector<float>>());
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, const std::string& isa, std::shared_ptr<ThreadPool> pool) {
             new (self) Program(kernels_named(isa), std::move(pool));
           })
      .def("embed", [](Program& self, std::shared_ptr<Matrix> table) { return ops::embed(self, std::move(table)); })
      .def("rms_norm", [](Program& self, Value x, const Array<const float>& weight,
                          float epsilon) { return ops::rms_norm(self, x, copy_of(weight), epsilon); })
      .def("project", ops::project, nb::arg("x"), nb::arg("projections"), nb::arg("residual").none())
      .def("input", &Program::input)
      .def("logits",
           [](Program& self, Value x, std::shared_ptr<Matrix> table) { return ops::logits(self, x, std::move(table)); })
      .def("project_heads",
           [](Program& self, Value x, const std::vector<std::shared_ptr<Matrix>>& matrices) {
             return ops::project_heads(self, x, {matrices.begin(), matrices.end()});
           })
      .def("gate", ops::gate)
      .def("split", ops::split)
      .def("concat", ops::concat)
      .def("convolve", [](Program& self, Value x, const Array<const float>& taps, const Array<const float>& bias,
                          bool silu) { return ops::convolve(self, x, copy_of(taps), copy_of(bias), silu); })
      .def("delta_rule", ops::delta_rule)
      .def("selective_scan", ops::selective_scan)
      .def("glu", ops::glu)
      .def("experts", ops::experts, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("rope_angles", [](Program& self, const Array<const float>& frequencies,
                             float scale) { return ops::rope_angles(self, copy_of(frequencies), scale); })
      .def("position_scale", ops::position_scale)
      .def("rope", ops::rope)
      .def("attention",
           [](Program& self, Value queries, Value keys, Value values, int kv_heads, float scale, int cache_type,
              int window, const std::vector<float>& sinks) {
             return ops::attention(self, queries, keys, values, kv_heads, scale, WeightType(cache_type), window, sinks);
           })
      .def("choose_keys",
           [](Program& self, Value queries, Value keys, Value weights, int count, int cache_type) {
             return ops::choose_keys(self, queries, keys, weights, count, WeightType(cache_type));
           })
      .def("sparse_attention",
           [](Program& self, Value queries, Value keys, Value chosen, int value_dim, float scale, int cache_type) {
             return ops::sparse_attention(self, queries, keys, chosen, value_dim, scale, WeightType(cache_type));
           })
      .def("latent_attention",
           [](Program& self, Value queries, Value keys, int value_dim, float scale, int cache_type) {
             return ops::latent_attention(self, queries, keys, value_dim, scale, WeightType(cache_type));
           })
      .def("borrowed_attention", ops::borrowed_attention)
      .def("guest", &Program::guest)
      .def("past_attention", ops::past_attention)
      .def("block_attention", ops::block_attention)
      .def("store_keys",
           [](Program& self, Value keys, Value values, int kv_heads, int cache_type, int window) {
             ops::store_keys(self, keys, values, kv_heads, WeightType(cache_type), window);
           })
      .def("block_convolve",
           [](Program& self, Value x, Value corrections, const Array<const float>& taps) {
             return ops::block_convolve(self, x, corrections, copy_of(taps));
           })
      .def("full_attention", ops::full_attention)
      .def("store", [](Program& self, Value x, int cache_type) { ops::store(self, x, WeightType(cache_type)); })
      .def("layer_norm", ops::layer_norm)
      .def("add", ops::add)
      .def("multiply", ops::multiply)
      .def("scale", ops::scale)
      .def("cap", ops::cap)
      .def("activate", ops::activate)
      .def("select", ops::select)
      .def("add_output", &Program::add_output)
      .def("finish", &Program::finish)
      .def("take_profile", &Program::take_profile, WithoutGil())
      .def("copy_page",
           [](Program& self, int group, int from, int to) { fill(self.page(group, to), self.page(group, from)); })
      .def("dump_page", [](Program& self, int group, int index) { return bytes_of(self.page(group, index)); })
      .def("fill_page", [](Program& self, int group, int index,
                           const nb::bytes& dumped) { fill(self.page(group, index), span_of(dumped)); })
      .def("copy_state", [](Program& self, int from, int to) { fill(self.state(to), self.state(from)); })
      .def("dump_state", [](Program& self, int index) { return bytes_of(self.state(index)); })
      .def("fill_state",
           [](Program& self, int index, const nb::bytes& dumped) { fill(self.state(index), span_of(dumped)); })
      .def(
          "read_rows",
          [](Program& self, int layer, const std::vector<int32_t>& pages, const Array<const int32_t>& slots,
             const Array<float>& rows) { self.read_rows(layer, pages, span_of(slots), span_of(rows)); },
          WithoutGil())
      .def(
          "write_rows",
          [](Program& self, int layer, const std::vector<int32_t>& pages, const Array<const int32_t>& slots,
             const Array<const float>& rows) { self.write_rows(layer, pages, span_of(slots), span_of(rows)); },
          WithoutGil())
      .def(
          "attention_mass",
          [](Program& self, int layer, const std::vector<int32_t>& pages, int cached, const Array<const float>& queries,
             const Array<float>& mass) { self.attention_mass(layer, pages, cached, span_of(queries), span_of(mass)); },
          WithoutGil())
      .def("run", [](Program& self, std::vector<Segment> segments, const Array<const float>& input,
                     const std::vector<Array<float>>& arrays, int threads) {
        std::vector<std::span<float>> outputs;
        for (const auto& array : arrays) outputs.push_back(span_of(array));
        const nb::gil_scoped_release released;
        self.run(std::move(segments), span_of(input), outputs, threads);
      });
}

void bind_sampler(nb::module_& m) {
  static const Kernels& fastest = *supported_kernels().front();
  nb::class_<Sampler>(m, "Sampler")
      .def(
          "__init__",
          [](Sampler* self, uint64_t seed, float temperature, int top_k, float top_p, float min_p, float repetition,
             float presence, float frequency, std::vector<std::pair<int32_t, float>> bias) {
            new (self) Sampler{&fastest, seed,       temperature, top_k,     top_p,
                               min_p,    repetition, presence,    frequency, std::move(bias)};
          },
          nb::arg("seed"), nb::arg("temperature"), nb::arg("top_k"), nb::arg("top_p"), nb::arg("min_p"),
          nb::arg("repetition_penalty"), nb::arg("presence_penalty"), nb::arg("frequency_penalty"),
          nb::arg("logit_bias"))
      .def("sample", [](const Sampler& self, const Array<const float>& logits, const Array<const int32_t>& tokens,
                        size_t prompt_length) { return self.sample(span_of(logits), span_of(tokens), prompt_length); });
  using Rows = std::tuple<const Sampler*, Array<const float>, Array<const int32_t>, size_t, std::vector<int32_t>>;
  m.def(
      "sample_all",
      [](const std::vector<Rows>& sequences, ThreadPool* pool) {
        std::vector<Draw> draws;
        for (const auto& [sampler, logits, tokens, prompt_length, draft] : sequences) {
          require(logits.ndim() == 2 && logits.shape(0) == draft.size() + 1, "each drafted token needs a row");
          draws.push_back({sampler, span_of(logits), span_of(tokens), prompt_length, draft});
        }
        if (draws.size() < 2) return sample_all(draws, nullptr);  // another thread might keep the GIL for long
        const nb::gil_scoped_release released;
        return sample_all(draws, pool);
      },
      nb::arg(), nb::arg().none());
  m.def("uniform_noise", uniform_noise);
  m.def("log_sum_exp", [](const Array<const float>& logits) { return log_sum_exp(fastest, span_of(logits)); });
  m.def("top_tokens",
        [](const Array<const float>& logits, size_t k) { return top_tokens(fastest, span_of(logits), k); });
  m.def("add_panel_odds", [](const Array<const float>& logits, const Array<float>& odds) {
    require(odds.size() == size_t(ceil_div(int(logits.size()), kLanes)), "each panel needs its odds");
    add_panel_odds(fastest, span_of(logits), span_of(odds));
  });
  m.def("likeliest", [](const Array<const float>& logits, size_t k) { return likeliest(fastest, span_of(logits), k); });
}

void bind_suffix_index(nb::module_& m) {
  nb::class_<SuffixIndex>(m, "SuffixIndex")
      .def(nb::init<int>())
      .def("__len__", &SuffixIndex::size)
      .def("append", [](SuffixIndex& self, const Array<const int32_t>& tokens) { self.append(span_of(tokens)); })
      .def("predict",
           [](const SuffixIndex& self, const Array<const int32_t>& context) { return self.predict(span_of(context)); });
}

}  // namespace

NB_MODULE(_native, m) {
  // Objects that a daemon thread or a traceback still holds at exit are not leaks.
  nb::set_leak_warnings(false);
  m.attr("PAGE_TOKENS") = kPageTokens;
  m.attr("CHUNK_TOKENS") = kChunkTokens;
  m.attr("PANEL_TOKENS") = kLanes;
  m.attr("NO_PAGE") = kNoPage;
  m.attr("UNDO_TOKENS") = kUndoTokens;
  m.attr("UNSELECTED") = kUnselected;
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("weight_types", [] {
    const Kernels& kernels = *supported_kernels().front();
    std::vector<int> types;
    for (const FormatKernels& format : *kernels.formats) types.push_back(int(format.type));
    return types;
  });
  bind_weights(m);
  bind_program(m);
  bind_sampler(m);
  bind_suffix_index(m);
}
