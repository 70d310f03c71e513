// The layers under test, their data, and what they must give, worked out in fp64.
#pragma once

#include <NvInferRuntime.h>

#include <string>
#include <vector>

using nvinfer1::DataType;

constexpr float kEpsilon = 1e-5f;
constexpr float kScale = 0.03125f;
constexpr int kMaxRows = 48;

// One layer on x of shape [rows, hidden], where rows is dynamic.
struct Case {
  std::string operation;
  int ranks;
  DataType type;
  int hidden;
  int axis = 0;
  int root = 0;
  bool has_bias = false;  // Also sets weight_offset to 1.
  std::string quant = "none";
  // An engine per rank, run in a world of threads. Otherwise one engine, and a world per rank.
  bool sharded = false;
  // Makes a GEMM's operands FP8.
  bool has_scales = false;

  bool is_norm() const { return operation.ends_with("RmsNorm"); }
  bool is_gemm() const { return operation.starts_with("Gemm"); }
  std::string name() const;
  std::string engine(int rank) const;
};

std::vector<Case> all_cases();
// The fused layer as shards, for 2, 4 or 8 ranks.
Case sharded_case(int ranks);

struct Tensor {
  std::string name;
  DataType type;
  std::vector<int64_t> dims;
  std::vector<double> values;

  size_t size_in_bytes() const;
  std::string bytes() const;
  nvinfer1::PluginTensorDesc desc() const;
};

// Differs with `rank` and `seed`, and is exact in every type.
std::vector<Tensor> make_inputs(const Case& layer, int rank, int rows, int seed);
std::vector<Tensor> expected_outputs(const Case& layer, int rank, int rows, int seed);
// Fails the test unless `actual`, each output's bytes, is `expected` as nearly as its type allows.
void check_outputs(const Case& layer, const std::vector<Tensor>& expected,
                   const std::vector<std::string>& actual);
