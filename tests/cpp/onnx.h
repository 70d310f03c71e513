// Writes the few kinds of ONNX model that these tests need.
#pragma once

#include <map>
#include <string>
#include <variant>

#include "cases.h"

using Attributes = std::map<std::string, std::variant<int, float, std::string, std::vector<int>>>;

// With the attribute `plugin_namespace`, it is one of our plugins.
struct Node {
  std::string type, name;
  std::vector<std::string> inputs, outputs;
  Attributes attributes;
};

Attributes attributes(const Case& layer, int rank);
// Quantised outputs leave through a stock DequantizeLinear.
std::string onnx_model(const Case& layer, const Attributes& attributes);
// The same inputs through a stock Relu, with no plugin.
std::string stock_model(const Case& layer);
// `nodes` on the fp32 input x of [rows, width]. The outputs are named with their types.
std::string graph_model(int width, const std::vector<Node>& nodes,
                        const std::map<std::string, DataType>& outputs);
