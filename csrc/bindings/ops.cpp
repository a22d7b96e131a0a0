// Converts the dataclasses of pyshard/head/ops.py to the structs of the same names.
#include <pybind11/native_enum.h>
#include <pybind11/stl.h>

#include <map>
#include <optional>

#include "bindings/arguments.h"
#include "bindings/module.h"

namespace pyshard {
namespace {

Scalar accumulate_dtype_of(Scalar stored) {
  return stored == Scalar::kFloat64 ? stored : Scalar::kFloat32;
}

Precision checked_precision(Scalar stored, Scalar compute_dtype) {
  require(stored != Scalar::kOpaque && stored != Scalar::kFloat16 &&
              compute_dtype != Scalar::kOpaque &&
              accumulate_dtype_of(stored) == accumulate_dtype_of(compute_dtype),
          "there is no kernel for these dtypes");
  return {stored, compute_dtype};
}

// Returns the precision of an op that does not touch the stored centres.
Precision precision_for(Scalar compute_dtype) {
  return checked_precision(accumulate_dtype_of(compute_dtype), compute_dtype);
}

// Readers of the arguments that several ops share.

KeyPrefix key_prefix(const Arguments& a) {
  const auto text = a.get<std::string>("key_prefix");
  require(text.size() <= KeyPrefix::kCapacity, "key_prefix is too long");
  KeyPrefix prefix{};
  prefix.length = static_cast<int>(text.copy(prefix.text, text.size()));
  return prefix;
}

int64_t capacity_of(const Arguments& a) { return a.length(a.has("index") ? "index" : "weight"); }

int64_t slot_count(const Arguments& a, const SampledCentres& centres) {
  return capacity_of(a) * centres.sub_centres;
}

// Checks the centres of an op that reads `count` slots from `first` on, padding included.
SampledCentres sampled_centres(const Arguments& a, int64_t width, int64_t first, int64_t count) {
  const int64_t classes = a.length("weight"), row = a.length("weight", 1);
  require(0 < width && width <= row && row % width == 0, "weight has the wrong shape");
  const int64_t sub_centres = row / width;
  require(0 <= first && 0 <= count && count <= capacity_of(a) * sub_centres - first &&
              first % sub_centres == 0 && count % sub_centres == 0,
          "the slots do not exist");
  const int64_t* index = a.optional_integers("index", {capacity_of(a)});
  if (index) {
    a.require_range("index", index + first / sub_centres, count / sub_centres, 0, classes + 1);
  }
  const char* weight = a.floats("weight", a.scalar("weight"), {classes, row});
  return {weight, index, classes, sub_centres, width};
}

// Reads each sample's slot, and checks that no slot is padding.
const int64_t* label_slots(const Arguments& a, const SampledCentres& centres, int64_t samples) {
  const int64_t* slots = a.integers("slots", {samples});
  a.require_range("slots", slots, samples, kWrongLabel, slot_count(a, centres));
  for (int64_t i = 0; a.is_on_host() && centres.index && i < samples; ++i) {
    if (slots[i] < 0) continue;
    const int64_t own = centres.index[slots[i] / centres.sub_centres];
    require(0 <= own && own < centres.num_classes, "index is out of range");
  }
  return slots;
}

SampleResults results_of(const Arguments& a, Scalar accumulate_dtype, int64_t samples) {
  return {a.floats("results", accumulate_dtype, {kResults, samples}), samples};
}

RankStatistics statistics_of(const Arguments& a, Scalar accumulate_dtype, int64_t ranks,
                             int64_t samples) {
  const int64_t rows = samples ? (a.length("statistics", 1) - 1) / samples : int64_t{kStatistics};
  require(rows == kCosineSum || rows == kBest || rows == kStatistics, "statistics do not fit");
  return {a.floats("statistics", accumulate_dtype, {ranks, 1 + rows * samples}), rows, samples};
}

FactoredGradient factored_gradient(const Arguments& a, int64_t sampled, int64_t width) {
  const Scalar compute_dtype = a.scalar("products");
  const int64_t padded = a.length("products"), labels = a.length("label_rows");
  require(compute_dtype != accumulate_dtype_of(compute_dtype) && sampled <= padded,
          "products do not fit");
  const auto float32 = [&](const char* name, Arguments::Shape shape) {
    return reinterpret_cast<float*>(a.floats(name, Scalar::kFloat32, shape));
  };
  FactoredGradient g{};
  g.products = a.floats("products", compute_dtype, {padded, width});
  g.centres = a.floats("centres", compute_dtype, {padded, width});
  if (!a.is_on_host()) g.checksums = a.integers("checksums", {sampled});
  g.inverse_norms = float32("inverse_norms", {sampled});
  g.smoothing_grad = a.optional_float32("smoothing_grad", {width});
  g.factors = float32("factors", {sampled, kFactors});
  g.label_rows = float32("label_rows", {labels, width});
  g.label_positions = a.integers("label_positions", {sampled});
  a.require_range("label_positions", g.label_positions, sampled, -1, labels);
  return g;
}

// Starts an op that has a row of `matrix`, or a number, for each sample.
template <class P>
P sample_op(const Arguments& a, const char* matrix, Precision precision) {
  P op{};
  static_cast<SampleOp&>(op) = {precision, a.length(matrix), a.length(matrix, 1)};
  return op;
}

char* rows_of(const Arguments& a, const char* name, const SampleOp& p, Scalar scalar) {
  return a.floats(name, scalar, {p.samples, p.width});
}

// Returns row `tile` of `row_max`.
char* tile_row_max(const Arguments& a, Scalar accumulate_dtype, int64_t samples, int64_t tile) {
  const int64_t tiles = a.length("row_max"), size = accumulate_dtype == Scalar::kFloat64 ? 8 : 4;
  require(0 <= tile && tile < tiles, "there is no such tile");
  return a.floats("row_max", accumulate_dtype, {tiles, samples}) + tile * samples * size;
}

TileProduct tile_product(const Arguments& a, const SampleOp& p, int64_t tile) {
  if (!a.has("product")) return {};
  const Scalar compute_dtype = p.precision.compute;
  return {rows_of(a, "product", p, compute_dtype),
          tile_row_max(a, accumulate_dtype_of(compute_dtype), p.samples, tile), tile == 0};
}

template <class P>
void read_logits(const Arguments& a, P& p) {
  p.precision = precision_for(a.scalar("logits"));
  p.samples = a.length("logits");
  p.padded = a.length("logits", 1);
  p.count = a.get<int64_t>("count");
  p.first_class = a.get<int64_t>("first_class");
  p.sub_centres = a.get<int64_t>("sub_centres");
  p.logits = a.floats("logits", p.precision.compute, {p.samples, p.padded});
  require(0 < p.count && p.count <= p.padded && p.padded <= INT32_MAX, "count does not fit");
  require(p.sub_centres > 0 && p.count % p.sub_centres == 0, "the tile splits a class");
  require(p.padded % 8 == 0 && reinterpret_cast<uintptr_t>(p.logits) % 16 == 0,
          "the rows of logits are not aligned");
}

// One reader for each op.

Op init_centres(const Arguments& a) {
  const int64_t rows = a.length("out"), width = a.length("out", 1);
  InitCentres p{};
  p.scalar = a.scalar("out");
  p.count = rows * width;
  p.first = a.get<int64_t>("first_class") * width;
  p.key = a.get<uint64_t>("key");
  p.deviation = a.get<double>("deviation");
  p.out = a.floats("out", p.scalar, {rows, width});
  return p;
}

Op mark_classes(const Arguments& a) {
  MarkClasses p{};
  p.first_class = a.get<int64_t>("first_class");
  p.num_classes = a.length("marks");
  p.num_labels = a.length("labels");
  p.prefix = key_prefix(a);
  p.draws = a.integers("draws", {});
  p.threshold = a.get<uint64_t>("threshold");
  p.labels = a.integers("labels", {p.num_labels});
  p.ignored_label = a.get<std::optional<int64_t>>("ignore_index").value_or(-1);
  p.marks = a.bytes("marks", p.num_classes);
  p.counts = a.integers("counts", {p.size().items});
  return p;
}

Op list_classes(const Arguments& a) {
  ListClasses p{};
  p.num_classes = a.length("marks");
  p.capacity = a.length("index");
  p.marks = a.bytes("marks", p.num_classes);
  p.counts = a.integers("counts", {p.size().items});
  a.require_range("counts", p.counts, p.size().items, 0, kChunk + 1);
  p.index = a.integers("index", {p.capacity});
  p.sampled = a.optional_integers("sampled", {});
  return p;
}

Op prepare_batch(const Arguments& a) {
  const Precision precision = checked_precision(a.scalar("weight"), a.scalar("normalized_compute"));
  const Scalar accumulate_dtype = accumulate_dtype_of(precision.stored);
  auto p = sample_op<PrepareBatch>(a, "embeddings", precision);
  p.embeddings = rows_of(a, "embeddings", p, accumulate_dtype);
  p.labels = a.integers("labels", {p.samples});
  p.centres = sampled_centres(a, p.width, 0, 0);
  p.capacity = capacity_of(a);
  p.sampled = a.optional_integers("sampled", {});
  p.first_class = a.get<int64_t>("first_class");
  p.all_classes = a.get<int64_t>("all_classes");
  p.ignores = a.has("ignore_index");
  if (p.ignores) p.ignore_index = a.get<int64_t>("ignore_index");
  p.scale = a.get<double>("scale");
  p.slots = a.integers("slots", {p.samples});
  p.normalized = rows_of(a, "normalized", p, accumulate_dtype);
  p.normalized_compute = rows_of(a, "normalized_compute", p, precision.compute);
  p.results = results_of(a, accumulate_dtype, p.samples);
  p.statistics = statistics_of(a, accumulate_dtype, 1, p.samples);
  return p;
}

Op prepare_reweighting(const Arguments& a) {
  PrepareReweighting p{};
  p.accumulate_dtype = accumulate_dtype_of(a.scalar("reweighting"));
  p.samples = a.length("slots");
  p.ranks = a.length("statistics");
  p.statistics = statistics_of(a, p.accumulate_dtype, p.ranks, p.samples);
  p.slots = a.integers("slots", {p.samples});
  p.fault = a.optional_float32("fault", {});
  p.reweighting = a.floats("reweighting", p.accumulate_dtype, {kThresholds + p.samples});
  const Arguments& margin = a.nested("margin");
  p.m2 = margin.get<double>("m2");
  p.m3 = margin.get<double>("m3");
  p.t = margin.get<double>("t");
  p.momentum = margin.get<double>("momentum");
  if (margin.has("running_t") && margin.scalar("running_t") == Scalar::kFloat64) {
    p.t_float64 = reinterpret_cast<double*>(margin.floats("running_t", Scalar::kFloat64, {}));
  } else {
    p.t_float32 = margin.optional_float32("running_t", {});
  }
  return p;
}

Op gather_centres(const Arguments& a) {
  GatherCentres p{};
  p.precision = checked_precision(a.scalar("weight"), a.scalar("out"));
  p.first_slot = a.get<int64_t>("first_slot");
  p.count = a.get<int64_t>("count");
  p.centres = sampled_centres(a, a.length("out", 1), p.first_slot, p.count);
  p.padded = a.length("out");
  require(p.count <= p.padded, "out is too short");
  p.out = a.floats("out", p.precision.compute, {p.padded, p.centres.width});
  const Scalar accumulate_dtype = accumulate_dtype_of(p.precision.stored);
  p.inverse_norms =
      a.optional_floats("inverse_norms", accumulate_dtype, {slot_count(a, p.centres)});
  p.checksums = a.optional_integers("checksums", {slot_count(a, p.centres)});
  return p;
}

Op exponentiate(const Arguments& a) {
  Exponentiate p{};
  read_logits(a, p);
  const Scalar accumulate_dtype = p.precision.stored;
  p.first_slot = a.get<int64_t>("first_slot");
  p.sampled = a.optional_integers("sampled", {});
  p.scale = a.get<double>("scale");
  p.filter_threshold = a.get<double>("filter_threshold");
  p.reweighting = a.optional_floats("reweighting", accumulate_dtype, {kThresholds + p.samples});
  p.slots = a.integers("slots", {p.samples});
  if (a.has("row_max"))
    p.row_max = tile_row_max(a, accumulate_dtype, p.samples, a.get<int64_t>("tile"));
  if (a.has("statistics")) p.statistics = statistics_of(a, accumulate_dtype, 1, p.samples);
  if (a.has("index")) {
    p.index = a.integers("index", {a.length("index")});
    const int64_t slots = a.length("index") * p.sub_centres;
    require(0 <= p.first_slot && p.first_slot <= slots - p.count, "index is too short");
  }
  return p;
}

Op update_topk(const Arguments& a) {
  UpdateTopK p{};
  read_logits(a, p);
  p.k = a.length("cosines", 1);
  require(p.k > 0, "cosines are empty");
  p.cosines = a.floats("cosines", p.precision.stored, {p.samples, p.k});
  p.classes = a.integers("classes", {p.samples, p.k});
  return p;
}

Op combine_ranks(const Arguments& a) {
  const Scalar accumulate_dtype = accumulate_dtype_of(a.scalar("results"));
  CombineRanks p{};
  static_cast<SampleOp&>(p) = {{accumulate_dtype, accumulate_dtype}, a.length("results", 1), 1};
  p.ranks = a.length("statistics");
  p.statistics = statistics_of(a, accumulate_dtype, p.ranks, p.samples);
  p.results = results_of(a, accumulate_dtype, p.samples);
  p.predictions = a.optional_integers("predictions", {p.samples});
  require(p.ranks > 0 && (!p.predictions || p.statistics.has_nearest()), "statistics do not fit");
  return p;
}

MarginParameters margin_of(const Arguments& a) {
  MarginParameters m{};
  m.m1 = a.get<double>("m1");
  m.m2 = a.get<double>("m2");
  m.m3 = a.get<double>("m3");
  m.min_cosine = a.get<double>("min_cosine");
  m.fallback_margin = a.get<double>("fallback_margin");
  m.keeps_falling = a.get<bool>("keeps_falling");
  m.batch_mean = a.optional_float32("batch_mean", {});
  m.batch_std = a.optional_float32("batch_std", {});
  require(!m.batch_mean == !m.batch_std, "AdaFace has two statistics");
  m.h = a.get<double>("h");
  m.momentum = a.get<double>("momentum");
  return m;
}

Op cross_entropy(const Arguments& a) {
  CrossEntropy p{};
  p.accumulate_dtype = accumulate_dtype_of(a.scalar("results"));
  p.samples = a.length("slots");
  p.ranks = a.length("statistics");
  p.rank = a.get<int64_t>("rank");
  p.own_start = a.get<int64_t>("own_start");
  p.own_stop = a.get<int64_t>("own_stop");
  p.results = results_of(a, p.accumulate_dtype, p.samples);
  p.statistics = statistics_of(a, p.accumulate_dtype, p.ranks, p.samples);
  p.labels = a.integers("labels", {p.samples});
  p.slots = a.integers("slots", {p.samples});
  p.weights = a.optional_floats("weights", p.accumulate_dtype, {p.samples});
  p.targets = a.optional_floats("targets", p.accumulate_dtype, {p.samples});
  if (!p.targets) p.margin = margin_of(a.nested("margin"));
  p.straight_through = a.get<bool>("straight_through");
  p.scale = a.get<double>("scale");
  p.label_smoothing = a.get<double>("label_smoothing");
  p.loss = a.floats("loss", p.accumulate_dtype, {});
  p.max_factor = a.floats("max_factor", p.accumulate_dtype, {});
  p.fault = a.optional_float32("fault", {});
  if (p.fault) p.cause = a.integers("cause", {kCauses});
  p.draws = a.optional_integers("draws", {});
  require(0 <= p.rank && p.rank < p.ranks && p.own_stop <= p.samples, "there is no such rank");
  require(p.label_smoothing == 0 || p.statistics.rows > kCosineSum, "statistics do not fit");
  return p;
}

Op tile_backward(const Arguments& a) {
  const Scalar compute_dtype =
                   a.scalar(a.has("scaled_embeddings") ? "scaled_embeddings" : "product"),
               accumulate_dtype = accumulate_dtype_of(compute_dtype);
  const int64_t tile = a.get<int64_t>("tile");
  auto p = sample_op<TileBackward>(a, "normalized", precision_for(compute_dtype));
  p.results = results_of(a, accumulate_dtype, p.samples);
  p.last = tile_product(a, p, tile - 1);
  if (p.last.product) p.d_normalized = rows_of(a, "d_normalized", p, accumulate_dtype);
  p.normalized = rows_of(a, "normalized", p, accumulate_dtype);
  p.row_max = tile_row_max(a, accumulate_dtype, p.samples, tile);
  p.max_factor = a.floats("max_factor", accumulate_dtype, {});
  p.scaled_embeddings = a.optional_floats("scaled_embeddings", compute_dtype, {p.samples, p.width});
  return p;
}

Op centres_backward(const Arguments& a) {
  CentresBackward p{};
  p.precision = precision_for(a.scalar("product"));
  const Scalar compute_dtype = p.precision.compute, accumulate_dtype = p.precision.stored;
  const int64_t padded = a.length("product"), sampled = a.length("row_norms");
  p.first_slot = a.get<int64_t>("first_slot");
  p.count = a.get<int64_t>("count");
  p.width = a.length("product", 1);
  require(0 <= p.first_slot && 0 <= p.count && p.count <= min_of(padded, sampled - p.first_slot),
          "the slots do not exist");
  p.centres = a.floats("centres", compute_dtype, {padded, p.width});
  p.inverse_norms = a.floats("inverse_norms", accumulate_dtype, {sampled});
  p.d_loss = a.floats("d_loss", accumulate_dtype, {});
  p.max_factor = a.floats("max_factor", accumulate_dtype, {});
  p.smoothing_grad = a.optional_floats("smoothing_grad", accumulate_dtype, {p.width});
  p.product = a.floats("product", compute_dtype, {padded, p.width});
  p.row_norms = a.floats("row_norms", accumulate_dtype, {sampled});
  if (compute_dtype == accumulate_dtype) return p;
  const Arguments& factored = a.nested("factored");
  p.factors =
      reinterpret_cast<float*>(factored.floats("factors", accumulate_dtype, {sampled, kFactors}));
  p.label_positions = factored.integers("label_positions", {sampled});
  return p;
}

// Reads the arguments that the last two ops of the backward pass share.
template <class P>
P final_backward_op(const Arguments& a, Scalar compute_dtype) {
  auto p = sample_op<P>(a, "normalized", checked_precision(a.scalar("weight"), compute_dtype));
  const Scalar accumulate_dtype = accumulate_dtype_of(compute_dtype);
  p.results = results_of(a, accumulate_dtype, p.samples);
  p.centres = sampled_centres(a, p.width, 0, 0);
  p.slots = label_slots(a, p.centres, p.samples);
  p.normalized = rows_of(a, "normalized", p, accumulate_dtype);
  p.d_loss = a.floats("d_loss", accumulate_dtype, {});
  p.d_cosines = a.optional_floats("d_cosines", accumulate_dtype, {p.samples});
  return p;
}

Op add_positive_gradient(const Arguments& a) {
  const Arguments* factored = a.has("factored") ? &a.nested("factored") : nullptr;
  const Scalar accumulate_dtype = accumulate_dtype_of(a.scalar("weight"));
  auto p = final_backward_op<AddPositiveGradient>(
      a, factored ? factored->scalar("products") : accumulate_dtype);
  const int64_t sampled = slot_count(a, p.centres);
  if (factored) {
    p.factored = factored_gradient(*factored, sampled, p.width);
    require(factored->length("label_rows") == p.samples, "label_rows has the wrong shape");
  } else {
    p.rows = a.floats("rows", accumulate_dtype, {sampled, p.width});
  }
  p.row_norms = a.floats("row_norms", accumulate_dtype, {sampled});
  return p;
}

Op embeddings_backward(const Arguments& a) {
  const Scalar accumulate_dtype = accumulate_dtype_of(a.scalar("weight"));
  auto p = final_backward_op<EmbeddingsBackward>(
      a, a.has("product") ? a.scalar("product") : accumulate_dtype);
  p.last = tile_product(a, p, a.length("row_max") - 1);
  p.d_normalized = rows_of(a, "d_normalized", p, accumulate_dtype);
  p.centre_sum = a.optional_floats("centre_sum", accumulate_dtype, {p.width});
  p.d_norms = a.optional_floats("d_norms", accumulate_dtype, {p.samples});
  p.factor = a.get<double>("factor");
  return p;
}

Op expand_gradient(const Arguments& a) {
  const Arguments& factored = a.nested("factored");
  auto p = sample_op<ExpandGradient>(a, "rows", precision_for(factored.scalar("products")));
  p.factored = factored_gradient(factored, p.samples, p.width);
  p.rows = reinterpret_cast<float*>(rows_of(a, "rows", p, Scalar::kFloat32));
  return p;
}

Op flag_non_finite(const Arguments& a) {
  FlagNonFinite p{};
  p.accumulate_dtype = accumulate_dtype_of(a.scalar("values"));
  p.count = a.length("values");
  p.values = a.floats("values", p.accumulate_dtype, {p.count});
  p.found_inf = a.optional_float32("found_inf", {});
  p.skip = reinterpret_cast<float*>(a.floats("flags", Scalar::kFloat32, {2}));
  p.unreported = p.skip + 1;
  return p;
}

Op prepare_update(const Arguments& a) {
  PrepareUpdate p{};
  p.accumulate_dtype = accumulate_dtype_of(a.scalar("coefficients"));
  p.rule = a.get<Rule>("rule");
  p.lr = a.get<double>("lr");
  p.weight_decay = a.get<double>("weight_decay");
  p.momentum = a.get<double>("momentum");
  p.dampening = a.get<double>("dampening");
  std::tie(p.beta1, p.beta2) = a.get<std::pair<double, double>>("betas");
  p.eps = a.get<double>("eps");
  p.nesterov = a.get<bool>("nesterov");
  p.maximize = a.get<bool>("maximize");
  p.lr_on_device = a.optional_floats("lr_on_device", p.accumulate_dtype, {});
  p.factor = a.optional_floats("factor", p.accumulate_dtype, {});
  p.skip = a.optional_float32("skip", {});
  p.step = a.optional_float32("step", {});
  p.coefficients = a.floats("coefficients", p.accumulate_dtype, {kCoefficients});
  p.key = a.optional_integers("key", {});
  if (p.key) p.prefix = key_prefix(a);
  return p;
}

Op update(const Arguments& a) {
  const Arguments* factored = a.has("factored") ? &a.nested("factored") : nullptr;
  const Scalar stored = a.scalar("weight"), accumulate_dtype = accumulate_dtype_of(stored);
  Update u{};
  u.rule = a.get<Rule>("rule");
  u.precision =
      checked_precision(stored, factored ? factored->scalar("products") : accumulate_dtype);
  const int64_t classes = a.length("weight"), row = a.length("weight", 1);
  constexpr const char* kNames[kMaxArrays] = {"weight", "first_moment", "second_moment",
                                              "max_second_moment"};
  for (int k = 0; k < kMaxArrays; ++k) {
    const bool is_used = k < array_count(u.rule);
    require(a.has(kNames[k]) == is_used, "the optimizer's state does not fit its rule");
    u.arrays[k] = is_used ? a.floats(kNames[k], stored, {classes, row}) : u.arrays[0];
  }
  u.sampled = capacity_of(a);
  u.width = factored ? factored->length("products", 1) : row;
  u.sub_centres = sampled_centres(a, u.width, 0, 0).sub_centres;
  u.rows = classes * u.sub_centres;
  u.index = sampled_centres(a, u.width, 0, u.slots()).index;
  if (factored) {
    u.factored = factored_gradient(*factored, u.slots(), u.width);
  } else {
    u.gradient = a.floats("gradient", accumulate_dtype, {u.sampled, u.width});
  }
  u.every_row = a.get<bool>("every_row");
  u.coefficients = a.floats("coefficients", accumulate_dtype, {kCoefficients});
  u.skip = a.optional_float32("skip", {});
  u.key = a.optional_integers("key", {});
  u.first_class = a.get<int64_t>("first_class");
  return u;
}

void run_op(const py::object& record, const py::object& to_dlpack, bool is_torch,
            const Queue& queue) {
  static const std::map<std::string_view, Op (*)(const Arguments&)> kReaders = {
      {"InitCentres", init_centres},
      {"MarkClasses", mark_classes},
      {"ListClasses", list_classes},
      {"PrepareBatch", prepare_batch},
      {"PrepareReweighting", prepare_reweighting},
      {"GatherCentres", gather_centres},
      {"Exponentiate", exponentiate},
      {"UpdateTopK", update_topk},
      {"CombineRanks", combine_ranks},
      {"CrossEntropy", cross_entropy},
      {"TileBackward", tile_backward},
      {"CentresBackward", centres_backward},
      {"AddPositiveGradient", add_positive_gradient},
      {"EmbeddingsBackward", embeddings_backward},
      {"ExpandGradient", expand_gradient},
      {"FlagNonFinite", flag_non_finite},
      {"PrepareUpdate", prepare_update},
      {"Update", update}};
  const Framework framework{to_dlpack, is_torch, queue};
  const Arguments arguments(record, framework);
  submit(kReaders.at(Py_TYPE(record.ptr())->tp_name)(arguments), queue);
}

}  // namespace

void bind_ops(py::module_& module) {
  py::native_enum<Rule>(module, "Rule", "enum.Enum")
      .value("PLAIN_SGD", Rule::kPlainSgd)
      .value("MOMENTUM_SGD", Rule::kMomentumSgd)
      .value("ADAMW", Rule::kAdamW)
      .value("AMSGRAD", Rule::kAmsGrad)
      .finalize();
  module.attr("CHUNK") = kChunk;
  module.attr("CLASS_BASE") = kClassBase;
  module.def("run_op", run_op);
}

}  // namespace pyshard
