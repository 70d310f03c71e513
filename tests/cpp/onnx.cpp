// The numbers are those of the fields in onnx.proto.
#include "onnx.h"

#include "tensorrt.h"

namespace {

std::string varint(uint64_t value) {
  return value < 128 ? std::string(1, char(value)) : char(value | 128) + varint(value >> 7);
}

std::string number(int field, int64_t value) { return varint(field << 3) + varint(value); }

std::string text(int field, const std::string& value) {
  return varint(field << 3 | 2) + varint(value.size()) + value;
}

std::string float_bytes(float value) { return {reinterpret_cast<const char*>(&value), 4}; }

std::string node(const Node& given) {
  const auto& [type, layer, inputs, outputs, attributes] = given;
  std::string node = text(3, layer) + text(4, type);
  if (attributes.contains("plugin_namespace")) node += text(7, "mdtrt");
  for (const auto& input : inputs) node += text(1, input);
  for (const auto& output : outputs) node += text(2, output);
  for (const auto& [name, value] : attributes) {
    std::string content = text(1, name);
    if (auto* real = std::get_if<float>(&value)) {
      content += number(20, 1) + varint(2 << 3 | 5) + float_bytes(*real);
    } else if (auto* integer = std::get_if<int>(&value)) {
      content += number(20, 2) + number(3, *integer);
    } else if (auto* integers = std::get_if<std::vector<int>>(&value)) {
      content += number(20, 7);
      for (int each : *integers) content += number(8, each);
    } else {
      content += number(20, 3) + text(4, std::get<std::string>(value));
    }
    node += text(5, content);
  }
  return text(1, node);
}

std::string element_type(DataType type) {
  static const std::map<DataType, int> codes{{DataType::kFLOAT, 1}, {DataType::kINT32, 6},
                                             {DataType::kBOOL, 9},  {DataType::kHALF, 10},
                                             {DataType::kBF16, 16}, {DataType::kFP8, 17}};
  return number(1, codes.at(type));
}

std::string input(const Tensor& tensor) {
  if (tensor.dims.empty()) {
    return text(5, number(2, 1) + text(8, tensor.name) + text(9, tensor.bytes()));
  }
  const std::string rows = tensor.name == "w" ? number(1, tensor.dims[0]) : text(2, "rows");
  std::string shape = tensor.dims.size() == 2 ? text(1, rows) : "";
  shape += text(1, number(1, tensor.dims.back()));
  const std::string type = text(1, element_type(tensor.type) + text(2, shape));
  return text(11, text(1, tensor.name) + text(2, type));
}

std::string output(const std::string& name, DataType type) {
  return text(12, text(1, name) + text(2, text(1, element_type(type))));
}

std::string model(const std::string& graph) {
  return number(1, 11) + text(7, text(2, "test") + graph) + text(8, number(2, 23)) +
         text(8, text(1, "mdtrt") + number(2, 1));
}

}  // namespace

Attributes attributes(const Case& layer, int rank) {
  Attributes all{{"plugin_namespace", "mdtrt"},
                 {"world_size", layer.ranks},
                 {"rank", layer.sharded ? rank : -1},
                 {"axis", layer.axis},
                 {"root", layer.root}};
  if (layer.has_scales) all["output_type"] = layer.type == DataType::kHALF ? "fp16" : "bf16";
  if (layer.is_norm()) {
    all.insert({{"epsilon", kEpsilon},
                {"has_bias", int(layer.has_bias)},
                {"weight_offset", float(layer.has_bias)},
                {"quant", layer.quant}});
  } else {
    all["reduce_op"] = "sum";
  }
  // The parser passes on only those that the plugin lists.
  return all;
}

std::string onnx_model(const Case& layer, const Attributes& attributes) {
  std::string graph;
  std::vector<std::string> inputs, outputs;
  for (const Tensor& tensor : make_inputs(layer, 0, layer.ranks, 0)) {
    graph += input(tensor);
    inputs.push_back(tensor.name);
  }
  for (const Tensor& tensor : expected_outputs(layer, 0, layer.ranks, 0)) {
    if (tensor.type == layer.type) graph += output(tensor.name, tensor.type);
    outputs.push_back(tensor.name);
  }
  graph += node({layer.operation, "layer", inputs, outputs, attributes});
  if (layer.quant == "none") return model(graph);
  if (layer.quant == "fp8") {
    graph += node({"DequantizeLinear", "values", {"y", "scale"}, {"z"}});
  } else {
    graph += node({"DequantizeLinear", "blocks", {"block_scales", "scale"}, {"scales"}});
    graph += node(
        {"DequantizeLinear", "values", {"y", "scales"}, {"z"}, {{"axis", 1}, {"block_size", 16}}});
  }
  return model(graph + output("z", DataType::kFLOAT));
}

std::string stock_model(const Case& layer) {
  return model(input(make_inputs(layer, 0, 1, 0)[0]) + node({"Relu", "stock", {"x"}, {"y"}}) +
               output("y", layer.type));
}

std::string graph_model(int width, const std::vector<Node>& nodes,
                        const std::map<std::string, DataType>& outputs) {
  std::string graph = input({"x", DataType::kFLOAT, {1, width}});
  for (const Node& each : nodes) graph += node(each);
  for (const auto& [name, type] : outputs) graph += output(name, type);
  return model(graph);
}
