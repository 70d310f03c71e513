#include "cases.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tensorrt.h"

namespace {

constexpr int kDepth = 32;

struct Format {
  const char* name;
  int exponent_bits, fraction_bits;

  int bits() const { return 1 + exponent_bits + fraction_bits; }
  int bias() const { return (1 << (exponent_bits - 1)) - 1; }

  double round(double value) const {
    if (value == 0) return value;
    const double unit = std::ldexp(1, std::ilogb(value) - fraction_bits);
    return std::nearbyint(value / unit) * unit;
  }

  // For zero and normal values that the format holds exactly.
  uint32_t encode(double value) const {
    if (value == 0) return 0;
    const int exponent = std::ilogb(value);
    const uint32_t fraction = std::ldexp(std::ldexp(std::abs(value), -exponent) - 1, fraction_bits);
    return uint32_t(value < 0) << (bits() - 1) | (exponent + bias()) << fraction_bits | fraction;
  }

  // Infinities and NaNs come out as values far larger than any in these tests.
  double decode(const std::string& bytes, size_t index) const {
    uint32_t code = 0;
    for (size_t bit = 0, at = index * bits(); bit < size_t(bits()); ++bit, ++at) {
      code |= uint32_t(bytes.at(at / 8) >> at % 8 & 1) << bit;
    }
    const int exponent = code >> fraction_bits & ((1 << exponent_bits) - 1);
    const double fraction = std::ldexp(code & ((1 << fraction_bits) - 1), -fraction_bits);
    const double size = std::ldexp(fraction + (exponent != 0), std::max(exponent, 1) - bias());
    return code >> (bits() - 1) ? -size : size;
  }
};

Format format(DataType type) {
  if (type == DataType::kHALF) return {"fp16", 5, 10};
  if (type == DataType::kBF16) return {"bf16", 8, 7};
  if (type == DataType::kFP8) return {"fp8", 4, 3};
  if (type == DataType::kFP4) return {"fp4", 2, 1};
  return {"fp32", 8, 23};
}

Tensor random(const char* name, DataType type, std::vector<int64_t> dims, unsigned seed) {
  std::mt19937 bits(seed);
  std::vector<double> values(dims.size() == 1 ? dims[0] : dims[0] * dims[1]);
  for (double& value : values) value = (int(bits() % 255) - 127) / 64.0;
  return {name, type, dims, values};
}

std::vector<Tensor> split(const Tensor& whole, int axis, int count) {
  std::vector<Tensor> pieces(count, {"y", whole.type, whole.dims});
  const int64_t width = whole.dims[1], length = whole.dims[axis] / count;
  for (Tensor& piece : pieces) piece.dims[axis] = length;
  for (size_t i = 0; i < whole.values.size(); ++i) {
    pieces[(axis == 0 ? i / width : i % width) / length].values.push_back(whole.values[i]);
  }
  return pieces;
}

Tensor join(const std::vector<Tensor>& pieces, int axis) {
  Tensor whole{"y", pieces[0].type, pieces[0].dims};
  const size_t size = pieces[0].values.size(), run = axis == 0 ? size : whole.dims[1];
  whole.dims[axis] *= pieces.size();
  for (size_t start = 0; start < size; start += run) {
    for (const Tensor& piece : pieces) {
      std::copy_n(&piece.values[start], run, std::back_inserter(whole.values));
    }
  }
  return whole;
}

// Row h of w picks one column of a, and the scales cancel, so the GEMM is exact.
std::vector<Tensor> factors(const Case& layer, int rank, int rows, unsigned seed) {
  const DataType type = layer.has_scales ? DataType::kFP8 : layer.type;
  Tensor a = random("a", type, {rows, kDepth}, seed), w{"w", type, {layer.hidden, kDepth}};
  for (double& value : a.values) value = format(type).round(value);
  w.values.resize(layer.hidden * kDepth);
  for (int h = 0; h < layer.hidden; ++h) w.values[h * kDepth + (h + rank) % kDepth] = 1;
  if (!layer.has_scales) return {a, w};
  return {a,
          w,
          {"a_scale", DataType::kFLOAT, {}, {kScale}},
          {"w_scale", DataType::kFLOAT, {}, {1 / kScale}}};
}

Tensor multiply(const Case& layer, const Tensor& a, const Tensor& w) {
  Tensor x{"x", layer.type, {a.dims[0], layer.hidden}};
  for (size_t row = 0; row < a.values.size(); row += kDepth) {
    for (auto h = w.values.begin(); h != w.values.end(); h += kDepth) {
      x.values.push_back(std::inner_product(h, h + kDepth, &a.values[row], 0.0));
    }
  }
  return x;
}

std::vector<Tensor> normalise(const Case& layer, const Tensor& sum,
                              const std::vector<Tensor>& inputs) {
  const Tensor* in = &inputs[layer.is_gemm() + 2 * layer.has_scales];
  const Format type = format(layer.type);
  const size_t hidden = layer.hidden;
  Tensor y = sum, residual = sum;
  residual.name = "new_residual";
  for (size_t row = 0; row < sum.values.size(); row += hidden) {
    double squares = 0;
    for (size_t i = 0; i < hidden; ++i) {
      const double bias = layer.has_bias ? in[3].values[i] : 0;
      const double total = type.round(type.round(sum.values[row + i]) + bias);
      residual.values[row + i] = type.round(total + in[1].values[row + i]);
      squares += std::pow(residual.values[row + i], 2);
    }
    for (size_t i = 0; i < hidden; ++i) {
      y.values[row + i] = residual.values[row + i] / std::sqrt(squares / hidden + kEpsilon) *
                          (layer.has_bias + in[2].values[i]);
    }
  }
  if (layer.quant == "none") return {y, residual};
  y.type = layer.quant == "fp8" ? DataType::kFP8 : DataType::kFP4;
  if (layer.quant == "fp8") return {y, residual};
  Tensor scales{"block_scales", DataType::kFP8, {y.dims[0], y.dims[1] / 16}};
  scales.values.resize(y.values.size() / 16);
  for (size_t i = 0; i < y.values.size(); ++i) {
    scales.values[i / 16] = std::max(scales.values[i / 16], std::abs(y.values[i]) / 6 / kScale);
  }
  return {y, residual, scales};
}

}  // namespace

std::string Case::name() const {
  return operation + "_" + format(type).name + "_n" + std::to_string(ranks) + "_h" +
         std::to_string(hidden) + "_axis" + std::to_string(axis) + "_" + quant;
}

std::string Case::engine(int rank) const {
  return sharded ? name() + "_rank" + std::to_string(rank) : name();
}

Case sharded_case(int ranks) {
  return {"AllReduceRmsNorm", ranks, DataType::kBF16, 1024, 0, 0, false, "none", true};
}

std::vector<Case> all_cases() {
  const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kBF16};
  const int hiddens[] = {1, 37, 576, 1001};
  std::vector<Case> cases;
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (int t = 0; t < 3; ++t) {
      cases.push_back({"AllReduce", ranks, types[t], hiddens[(ranks + t) % 4]});
      cases.push_back({"AllReduceRmsNorm", ranks, types[t], hiddens[(ranks + t + 1) % 4], 0, 0,
                       ranks % 3 == 0});
    }
  }
  for (const char* operation :
       {"AllGather", "ReduceScatter", "AllToAll", "GatherToRoot", "ScatterFromRoot"}) {
    for (int axis : {0, 1}) cases.push_back({operation, 3, types[axis + 1], 21, axis, 1});
  }
  for (const char* operation : {"Broadcast", "ReduceToRoot"}) {
    cases.push_back({operation, 3, DataType::kFLOAT, 21, 0, 2});
  }
  for (const char* quant : {"fp8", "nvfp4"}) {
    cases.push_back({"AllReduceRmsNorm", 2, DataType::kHALF, 96, 0, 0, true, quant});
  }
  for (const char* operation : {"GemmAllReduce", "GemmAllReduceRmsNorm"}) {
    for (int t = 0; t < 3; ++t) cases.push_back({operation, 2 + t, types[t], 48});
    cases.push_back({.operation = operation,
                     .ranks = 2,
                     .type = DataType::kBF16,
                     .hidden = 48,
                     .has_scales = true});
  }
  cases.push_back(
      {"GemmAllReduceRmsNorm", 2, DataType::kHALF, 96, 0, 0, true, "nvfp4", false, true});
  for (int ranks : {2, 4, 8}) cases.push_back(sharded_case(ranks));
  return cases;
}

size_t Tensor::size_in_bytes() const { return values.size() * format(type).bits() / 8; }

std::string Tensor::bytes() const {
  std::string bytes;
  for (double value : values) {
    const uint32_t code = format(type).encode(value);
    bytes.append(reinterpret_cast<const char*>(&code), format(type).bits() / 8);
  }
  return bytes;
}

nvinfer1::PluginTensorDesc Tensor::desc() const {
  nvinfer1::PluginTensorDesc desc{{int32_t(dims.size()), {}}, type, {}, 1};
  std::copy(dims.begin(), dims.end(), desc.dims.d);
  return desc;
}

std::vector<Tensor> make_inputs(const Case& layer, int rank, int rows, int seed) {
  const unsigned base = seed * 100;
  std::vector<Tensor> inputs{random("x", layer.type, {rows, layer.hidden}, base + rank)};
  if (layer.is_gemm()) inputs = factors(layer, rank, rows, base + rank);
  if (!layer.is_norm()) return inputs;
  inputs.push_back(random("residual", layer.type, {rows, layer.hidden}, base + 10 + rank));
  inputs.push_back(random("weight", layer.type, {layer.hidden}, base + 20));
  if (layer.has_bias)
    inputs.push_back(random("bias", layer.type, {layer.hidden}, base + 30 + rank));
  if (layer.quant != "none") inputs.push_back({"scale", DataType::kFLOAT, {}, {kScale}});
  return inputs;
}

std::vector<Tensor> expected_outputs(const Case& layer, int rank, int rows, int seed) {
  std::vector<Tensor> xs;
  for (int other = 0; other < layer.ranks; ++other) {
    const std::vector<Tensor> inputs = make_inputs(layer, other, rows, seed);
    xs.push_back(layer.is_gemm() ? multiply(layer, inputs[0], inputs[1]) : inputs[0]);
    xs.back().name = "y";
  }
  Tensor y = xs[0];
  for (int other = 1; other < layer.ranks; ++other) {
    for (size_t i = 0; i < y.values.size(); ++i) y.values[i] += xs[other].values[i];
  }
  if (layer.is_norm()) return normalise(layer, y, make_inputs(layer, rank, rows, seed));
  for (double& value : y.values) value = format(layer.type).round(value);

  const std::string& operation = layer.operation;
  const auto my_piece = [&](const Tensor& x) { return split(x, layer.axis, layer.ranks)[rank]; };
  if (operation == "AllToAll") std::transform(xs.begin(), xs.end(), xs.begin(), my_piece);
  if (operation == "AllToAll" || contains(operation, "Gather")) y = join(xs, layer.axis);
  if (operation == "Broadcast" || operation == "ScatterFromRoot") y = xs[layer.root];
  if (contains(operation, "Scatter")) y = my_piece(y);
  if (contains(operation, "ToRoot") && rank != layer.root) y.values.assign(y.values.size(), 0);
  return {y};
}

void check_outputs(const Case& layer, const std::vector<Tensor>& expected,
                   const std::vector<std::string>& actual) {
  for (size_t output = 0; output < expected.size(); ++output) {
    const Tensor& due = expected[output];
    const Format type = format(due.type);
    // Sums of this data are exact. The norm is worked out in fp32 and rounded once.
    const bool exact = !layer.is_norm() || output == 1;
    const double fraction =
        std::ldexp(1, -type.fraction_bits - 1) + (type.bits() < 16 ? 2e-3 : 2e-6);
    for (size_t i = 0; i < due.values.size(); ++i) {
      double value = type.decode(actual.at(output), i);
      double slack = exact ? 0 : std::abs(due.values[i]) * fraction + 1e-7;
      if (output == 0 && type.bits() < 16) {
        const double block =
            type.bits() == 4 ? format(DataType::kFP8).decode(actual[2], i / 16) : 1;
        value *= kScale * block;
        slack += kScale * block * std::ldexp(1, -type.bias() - type.fraction_bits);  // Subnormals.
      }
      if (std::abs(value - due.values[i]) <= slack) continue;
      throw std::runtime_error(layer.name() + ": " + due.name + "[" + std::to_string(i) + "] is " +
                               std::to_string(value) + ", not " + std::to_string(due.values[i]));
    }
  }
}
