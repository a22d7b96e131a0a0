// From the records of pyshard/head/passes.py to the structs of the same names.
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <map>
#include <numeric>

#include "bindings/arguments.h"
#include "bindings/module.h"

namespace pyshard {
namespace {

Scalar real_for(Scalar stored) { return stored == Scalar::kFloat64 ? stored : Scalar::kFloat32; }

Precision checked_precision(Scalar stored, Scalar narrow) {
  require(stored != Scalar::kOpaque && stored != Scalar::kFloat16 && narrow != Scalar::kOpaque &&
              real_for(stored) == real_for(narrow),
          "there is no kernel for these dtypes");
  return {stored, narrow};
}

Pass draw_centres(const Arguments& a) {
  const int64_t rows = a.length("out"), width = a.length("out", 1);
  DrawCentres p{};
  p.scalar = a.scalar("out");
  p.count = rows * width;
  p.first = a.get<int64_t>("first_class") * width;
  p.key = a.get<uint64_t>("key");
  p.deviation = a.get<double>("deviation");
  p.out = a.floats("out", p.scalar, {rows, width});
  return p;
}

Pass mark_sample(const Arguments& a) {
  MarkSample p{};
  p.first_class = a.get<int64_t>("first_class");
  p.num_classes = a.length("marks");
  p.num_labels = a.length("labels");
  p.key = a.get<uint64_t>("key");
  p.threshold = a.get<uint64_t>("threshold");
  p.labels = a.integers("labels", p.num_labels);
  p.marks = a.bytes("marks", p.num_classes);
  p.counts = a.integers("counts", p.size().items);
  return p;
}

Pass list_sample(const Arguments& a) {
  ListSample p{};
  p.num_classes = a.length("marks");
  p.sampled = a.length("index");
  p.marks = a.bytes("marks", p.num_classes);
  p.counts = a.indices("counts", p.size().items, 0, kChunk + 1);
  p.index = a.integers("index", p.sampled);
  require(!a.is_on_host() ||
              std::accumulate(p.counts, p.counts + p.size().items, int64_t{0}) == p.sampled,
          "index does not fit the counts");
  return p;
}

TileCentres tile_centres(const Arguments& a) {
  const int64_t rows = a.length("weight"), width = a.length("weight", 1);
  TileCentres centres{a.floats("weight", a.scalar("weight"), {rows, width}), nullptr, rows, width};
  if (a.has("index")) {
    centres.count = a.length("index");
    centres.index = a.indices("index", centres.count, 0, rows);
  }
  return centres;
}

Pass gather_centres(const Arguments& a) {
  GatherCentres p{};
  p.precision = checked_precision(a.scalar("weight"), a.scalar("out"));
  p.centres = tile_centres(a);
  p.padded = a.length("out");
  require(p.centres.count <= p.padded, "out is too short");
  p.out = a.floats("out", p.precision.narrow, {p.padded, p.centres.width});
  return p;
}

Pass exponentiate(const Arguments& a) {
  const Scalar narrow = a.scalar("logits"), real = real_for(narrow);
  Exponentiate p{};
  p.precision = checked_precision(real, narrow);
  p.samples = a.length("logits");
  p.padded = a.length("logits", 1);
  p.first_slot = a.get<int64_t>("first_slot");
  p.count = a.get<int64_t>("count");
  p.scale = a.get<double>("scale");
  p.filter_threshold = a.get<double>("filter_threshold");
  p.slots = a.integers("slots", p.samples);
  p.logits = a.floats("logits", narrow, {p.samples, p.padded});
  p.peaks = a.floats("peaks", real, {p.samples});
  if (a.has("statistics")) p.statistics = a.floats("statistics", real, {kStatistics, p.samples});
  if (a.has("nearest")) p.nearest = a.floats("nearest", real, {kNearest, p.samples});
  if (a.has("index")) p.index = a.integers("index", p.count);
  p.first_class = a.get<int64_t>("first_class");
  require(0 < p.count && p.count <= p.padded && p.padded <= INT32_MAX, "count does not fit");
  require(p.padded % 8 == 0 && reinterpret_cast<uintptr_t>(p.logits) % 16 == 0,
          "the rows of logits are not aligned");
  return p;
}

Pass project_centres(const Arguments& a) {
  ProjectCentres p{};
  p.precision = checked_precision(a.scalar("weight"), a.scalar("product"));
  p.centres = tile_centres(a);
  const Scalar real = real_for(p.precision.stored);
  const int64_t count = p.centres.count, width = p.centres.width, padded = a.length("product");
  require(count <= padded, "product is too short");
  p.product = a.floats("product", p.precision.narrow, {padded, width});
  p.largest = a.floats("largest", real, {1});
  p.rows = a.floats("rows", real, {count, width});
  p.row_norms = a.floats("row_norms", real, {count});
  return p;
}

// Reads the arrays of a pass that has a row, or a number, for each sample.
class SampleArguments {
 public:
  SampleArguments(const Arguments& a, int64_t samples, int64_t width, Scalar stored, Scalar narrow)
      : base{checked_precision(stored, narrow), samples, width}, real(real_for(stored)), a_(a) {}

  char* vector(const char* name) const { return a_.floats(name, real, {base.samples}); }
  char* matrix(const char* name) const { return a_.floats(name, real, {base.samples, base.width}); }
  char* narrow(const char* name) const {
    return a_.floats(name, base.precision.narrow, {base.samples, base.width});
  }
  char* weight() const {
    return a_.floats("weight", base.precision.stored, {a_.length("weight"), base.width});
  }
  const int64_t* classes() const {
    return a_.indices("classes", base.samples, -1, a_.length("weight"));
  }

  const SamplePass base;
  const Scalar real;

 private:
  const Arguments& a_;
};

// For a pass whose size is that of `matrix`, and whose types are those of the other two arrays.
SampleArguments samples_of(const Arguments& a, const char* matrix, const char* stored,
                           const char* narrow) {
  return {a, a.length(matrix), a.length(matrix, 1), a.scalar(stored), a.scalar(narrow)};
}

template <class P>
P sample_pass(const SampleArguments& s) {
  P pass{};
  static_cast<SamplePass&>(pass) = s.base;
  return pass;
}

Pass prepare_samples(const Arguments& a) {
  const SampleArguments s = samples_of(a, "embeddings", "weight", "narrow_units");
  auto p = sample_pass<PrepareSamples>(s);
  p.embeddings = s.matrix("embeddings");
  p.weight = s.weight();
  p.labels = a.integers("labels", p.samples);
  p.first_class = a.get<int64_t>("first_class");
  p.num_classes = a.length("weight");
  if (a.has("index")) {
    p.sampled = a.length("index");
    p.index = a.indices("index", p.sampled, 0, p.num_classes);
  }
  p.scale = a.get<double>("scale");
  p.classes = a.integers("classes", p.samples);
  p.slots = a.integers("slots", p.samples);
  p.units = s.matrix("units");
  p.narrow_units = s.narrow("narrow_units");
  p.norms = s.vector("norms");
  p.inverse_norms = s.vector("inverse_norms");
  p.statistics = a.floats("statistics", s.real, {kStatistics, p.samples});
  return p;
}

// For a pass with no matrix of samples.
SampleArguments vectors_of(const Arguments& a, const char* vector) {
  return {a, a.length(vector), 1, a.scalar(vector), a.scalar(vector)};
}

Pass combine_ranks(const Arguments& a) {
  const SampleArguments s = vectors_of(a, "others");
  auto p = sample_pass<CombineRanks>(s);
  p.ranks = a.length("statistics");
  p.statistics = a.floats("statistics", s.real, {p.ranks, kStatistics, p.samples});
  p.others = s.vector("others");
  p.cosines = s.vector("cosines");
  return p;
}

Pass tile_factors(const Arguments& a) {
  const SampleArguments s = vectors_of(a, "others");
  auto p = sample_pass<TileFactors>(s);
  p.scale = a.get<double>("scale");
  p.d_others = s.vector("d_others");
  p.others = s.vector("others");
  p.peaks = s.vector("peaks");
  p.factors = s.vector("factors");
  p.largest = a.floats("largest", s.real, {1});
  return p;
}

Pass start_unit_gradient(const Arguments& a) {
  const SampleArguments s = samples_of(a, "d_units", "weight", "d_units");
  auto p = sample_pass<StartUnitGradient>(s);
  p.weight = s.weight();
  p.d_cosines = s.vector("d_cosines");
  p.classes = s.classes();
  p.d_units = s.matrix("d_units");
  return p;
}

Pass add_unit_gradient(const Arguments& a) {
  const SampleArguments s = samples_of(a, "d_units", "d_units", "product");
  auto p = sample_pass<AddUnitGradient>(s);
  p.product = s.narrow("product");
  p.factors = s.vector("factors");
  p.d_units = s.matrix("d_units");
  return p;
}

Pass weigh_units(const Arguments& a) {
  const SampleArguments s = samples_of(a, "units", "units", "out");
  auto p = sample_pass<WeighUnits>(s);
  p.units = s.matrix("units");
  p.factors = s.vector("factors");
  p.largest = a.floats("largest", s.real, {1});
  p.out = s.narrow("out");
  return p;
}

Pass add_own_gradient(const Arguments& a) {
  const SampleArguments s = samples_of(a, "units", "weight", "units");
  auto p = sample_pass<AddOwnGradient>(s);
  const int64_t sampled = a.length("rows");
  p.weight = s.weight();
  p.units = s.matrix("units");
  p.d_cosines = s.vector("d_cosines");
  p.classes = s.classes();
  p.slots = a.indices("slots", p.samples, -1, sampled);
  p.rows = a.floats("rows", s.real, {sampled, p.width});
  p.row_norms = a.floats("row_norms", s.real, {sampled});
  return p;
}

Pass add_common_gradient(const Arguments& a) {
  const SampleArguments s = samples_of(a, "rows", "weight", "rows");
  auto p = sample_pass<AddCommonGradient>(s);
  p.centres = tile_centres(a);
  require(p.centres.count == p.samples && p.centres.width == p.width, "rows do not fit");
  p.d_unit = a.floats("d_unit", s.real, {p.width});
  p.rows = s.matrix("rows");
  p.row_norms = s.vector("row_norms");
  return p;
}

Pass project_embeddings(const Arguments& a) {
  const SampleArguments s = samples_of(a, "units", "units", "units");
  auto p = sample_pass<ProjectEmbeddings>(s);
  p.factor = a.get<double>("factor");
  p.d_units = s.matrix("d_units");
  p.d_norms = s.vector("d_norms");
  p.units = s.matrix("units");
  p.inverse_norms = s.vector("inverse_norms");
  p.out = s.matrix("out");
  return p;
}

Coefficients<double> coefficients_of(const py::object& record) {
  const auto field = [&](const char* name) { return record.attr(name).cast<double>(); };
  Coefficients<double> c{};
  c.lr = field("lr");
  c.gradient_factor = field("gradient_factor");
  c.decay = field("decay");
  c.keep_first = field("keep_first");
  c.take_first = field("take_first");
  c.keep_second = field("keep_second");
  c.take_second = field("take_second");
  c.gradient_share = field("gradient_share");
  c.momentum_share = field("momentum_share");
  c.root_correction = field("root_correction");
  c.eps = field("eps");
  return c;
}

Pass update(const Arguments& a) {
  Update u{};
  u.rule = a.get<Rule>("rule");
  u.scalar = a.scalar("weight");
  const Scalar real = checked_precision(u.scalar, real_for(u.scalar)).narrow;
  u.rows = a.length("weight");
  u.width = a.length("weight", 1);
  constexpr const char* kNames[kMaxArrays] = {"weight", "first", "second", "peak"};
  for (int k = 0; k < kMaxArrays; ++k) {
    const bool is_used = k < array_count(u.rule);
    require(a.has(kNames[k]) == is_used, "the optimizer's state does not fit its rule");
    u.arrays[k] = is_used ? a.floats(kNames[k], u.scalar, {u.rows, u.width}) : u.arrays[0];
  }
  u.sampled = a.has("index") ? a.length("index") : u.rows;
  if (a.has("index")) u.index = a.indices("index", u.sampled, 0, u.rows);
  u.gradient = a.floats("gradient", real, {u.sampled, u.width});
  if (a.has("factor")) u.factor = a.floats("factor", real, {1});
  u.every_row = a.get<bool>("every_row");
  u.key = a.get<uint64_t>("key");
  u.first_class = a.get<int64_t>("first_class");
  u.coefficients = coefficients_of(a.get<py::object>("coefficients"));
  return u;
}

void run_pass(const std::string& name, const py::dict& fields, const Queue& queue) {
  static const std::map<std::string, Pass (*)(const Arguments&)> kReaders = {
      {"DrawCentres", draw_centres},
      {"MarkSample", mark_sample},
      {"ListSample", list_sample},
      {"PrepareSamples", prepare_samples},
      {"GatherCentres", gather_centres},
      {"Exponentiate", exponentiate},
      {"CombineRanks", combine_ranks},
      {"TileFactors", tile_factors},
      {"StartUnitGradient", start_unit_gradient},
      {"AddUnitGradient", add_unit_gradient},
      {"WeighUnits", weigh_units},
      {"ProjectCentres", project_centres},
      {"AddOwnGradient", add_own_gradient},
      {"AddCommonGradient", add_common_gradient},
      {"ProjectEmbeddings", project_embeddings},
      {"Update", update}};
  submit(kReaders.at(name)(Arguments(fields, queue.device)), queue);
}

}  // namespace

void bind_passes(py::module_& module) {
  py::native_enum<Rule>(module, "Rule", "enum.Enum")
      .value("PLAIN_SGD", Rule::kPlainSgd)
      .value("MOMENTUM_SGD", Rule::kMomentumSgd)
      .value("ADAMW", Rule::kAdamW)
      .value("AMSGRAD", Rule::kAmsGrad)
      .finalize();
  module.attr("CHUNK") = kChunk;
  module.attr("CLASS_BASE") = kClassBase;
  module.def("run_pass", run_pass, py::arg("name"), py::arg("fields"), py::arg("queue"));
}

}  // namespace pyshard
