// The real parser and builder, which write the engines that the other tests read.
#include <NvInfer.h>
#include <NvOnnxParser.h>
#include <gtest/gtest.h>

#include <fstream>
#include <memory>
#include <regex>

#include "onnx.h"
#include "summer.h"

using namespace nvinfer1;

namespace {

// The attributes of a plugin on two ranks, and `more`.
Attributes with(Attributes more) {
  more.insert({{"plugin_namespace", "mdtrt"}, {"world_size", 2}, {"reduce_op", "sum"}});
  return more;
}

class Build : public testing::Test {
 protected:
  void SetUp() override {
    auto* create = symbol<IBuilder*(ILogger*, int)>(tensorrt(), "createInferBuilder_INTERNAL");
    builder_.reset(create(&logger_, tensorrt_version()));
    require(builder_ != nullptr, "no builder: " + logger_.take());
  }

  // The engine's bytes, or none after a failure.
  std::string build(const std::string& model, int profiles = 1) {
    auto* create_parser = symbol<nvonnxparser::IParser*(INetworkDefinition*, ILogger*, int)>(
        open_library("MDTRT_TEST_PARSER"), "createNvOnnxParser_INTERNAL");
    const std::unique_ptr<INetworkDefinition> network(
        builder_->createNetworkV2(1U << int(NetworkDefinitionCreationFlag::kSTRONGLY_TYPED)));
    const std::unique_ptr<nvonnxparser::IParser> parser(
        create_parser(network.get(), &logger_, NV_ONNX_PARSER_VERSION));
    if (!parser->parse(model.data(), model.size())) return "";
    const std::unique_ptr<IBuilderConfig> config(builder_->createBuilderConfig());
    for (int i = 0; i < profiles; ++i) config->addOptimizationProfile(profile(*network));
    // Only then does the log have each layer of the schedule, and is the builder free to move them.
    if (logger_.level == ILogger::Severity::kVERBOSE) {
      config->setProfilingVerbosity(ProfilingVerbosity::kDETAILED);
      config->setMaxAuxStreams(4);
    }
    const std::unique_ptr<IHostMemory> plan(builder_->buildSerializedNetwork(*network, *config));
    return plan ? std::string(static_cast<const char*>(plan->data()), plan->size()) : "";
  }

  IOptimizationProfile* profile(const INetworkDefinition& network) {
    IOptimizationProfile* profile = builder_->createOptimizationProfile();
    for (int i = 0; i < network.getNbInputs(); ++i) {
      const ITensor& input = *network.getInput(i);
      Dims dims = input.getDimensions();
      if (dims.nbDims != 2 || dims.d[0] != -1) continue;
      for (auto bound :
           {OptProfileSelector::kMIN, OptProfileSelector::kOPT, OptProfileSelector::kMAX}) {
        dims.d[0] = bound == OptProfileSelector::kMIN ? 3 : kMaxRows;
        profile->setDimensions(input.getName(), bound, dims);
      }
    }
    return profile;
  }

  // The one-letter names of the plugins in the built engine, in the order in which it runs them.
  std::string schedule(const std::vector<Node>& nodes,
                       const std::map<std::string, DataType>& outputs) {
    logger_.level = ILogger::Severity::kVERBOSE;
    const bool is_built = !build(graph_model(8, nodes, outputs)).empty();
    std::istringstream log(logger_.take());
    require(is_built, log.str());
    const std::regex layer("^Name: ([A-Z])(_\\w+)?, LayerType: ");
    std::string names, line;
    for (std::smatch match; std::getline(log, line);) {
      if (std::regex_search(line, match, layer)) names += match[1];
    }
    return names;
  }

  void save(const std::string& name, const std::string& model, int profiles = 1) {
    const std::string engine = build(model, profiles);
    ASSERT_FALSE(engine.empty()) << name << ": " << logger_.take();
    std::filesystem::create_directories(engine_path(name).parent_path());
    ASSERT_TRUE((std::ofstream(engine_path(name), std::ios::binary) << engine).good());
  }

  void expect_refusal(const Case& layer, const Attributes& fields, const std::string& cause) {
    EXPECT_TRUE(build(onnx_model(layer, fields)).empty()) << cause;
    const std::string log = logger_.take();
    EXPECT_PRED2(contains, log, "[mdtrt] " + layer.operation);
    EXPECT_PRED2(contains, log, cause);
  }

  Logger logger_;
  std::unique_ptr<IBuilder> builder_;
};

TEST_F(Build, EveryPlugin) {
  for (const Case& layer : all_cases()) {
    for (int rank = 0; rank < (layer.sharded ? layer.ranks : 1); ++rank) {
      save(layer.engine(rank), onnx_model(layer, attributes(layer, rank)));
    }
  }
  save("stock", stock_model(all_cases()[0]));
}

TEST_F(Build, Summers) {
  const std::map<std::string, Attributes> plans{
      {kSummer, {}},
      {kSummerOfRank1, {{"rank", 1}}},
      {kSummerOfASubgroup, {{"world_size", 3}, {"group", std::vector{0, 1}}}}};
  for (const auto& [name, own] : plans) {
    Node scatter{"ReduceScatter", "first", {"x"}, {"piece", "token"}, with(own)};
    Node gather{"AllGather", "second", {"piece", "token"}, {"y"}, with(own)};
    scatter.attributes["has_token"] = gather.attributes["has_after"] = 1;
    save(name, graph_model(kSummerWidth, {scatter, gather}, {{"y", DataType::kFLOAT}}),
         kSummerProfiles);
    EXPECT_EQ(saved_states(read_engine(name)).size(), 2U) << "a state differs between profiles";
  }
}

TEST_F(Build, ATokenFixesTheOrderOfIndependentCollectives) {
  const Node add{"Add", "add", {"a", "b"}, {"y"}};
  const std::map<std::string, DataType> outputs{{"y", DataType::kFLOAT}};
  // Whichever order the builder likes for this graph, one of the two chains goes against it.
  for (const std::string order : {"AB", "BA"}) {
    Node a{"AllReduce", "A", {"x"}, {"a"}, with({})}, b{"Broadcast", "B", {"x"}, {"b"}, with({})};
    Node &first = order == "AB" ? a : b, &second = order == "AB" ? b : a;
    first.outputs.push_back(second.inputs.emplace_back("token"));
    first.attributes["has_token"] = second.attributes["has_after"] = 1;
    EXPECT_EQ(schedule({a, b, add}, outputs), order);
  }
}

TEST_F(Build, AfterKeepsAnUnreadCollectiveAlive) {
  const Node unread{"GatherToRoot", "A", {"x"}, {"a"}, with({})};
  Node read{"AllReduce", "B", {"x"}, {"y"}, with({})};
  EXPECT_EQ(schedule({unread, read}, {{"y", DataType::kFLOAT}}), "B");
  // Any tensor will do, and not only a token.
  read.inputs.push_back("a");
  read.attributes["has_after"] = 1;
  EXPECT_EQ(schedule({unread, read}, {{"y", DataType::kFLOAT}}), "AB");
}

TEST_F(Build, ATokenThatIsAnOutputKeepsAWholeChainAlive) {
  const Attributes link = with({{"has_after", 1}, {"has_token", 1}});
  const std::vector<Node> nodes{{"AllReduce", "A", {"x"}, {"y", "t0"}, with({{"has_token", 1}})},
                                {"AllGather", "B", {"x", "t0"}, {"b", "t1"}, link},
                                {"Broadcast", "C", {"x", "t1"}, {"c", "t2"}, link}};
  EXPECT_EQ(schedule(nodes, {{"y", DataType::kFLOAT}}), "A");
  EXPECT_EQ(schedule(nodes, {{"y", DataType::kFLOAT}, {"t2", DataType::kINT32}}), "ABC");
}

TEST_F(Build, AMissingAfterIsNamedInTensorRtsLog) {
  const Case layer{"AllReduce", 2, DataType::kFLOAT, 8};
  expect_refusal(layer, with({{"has_after", 1}}), "after");
}

TEST_F(Build, BadFieldsAreNamedInTensorRtsLog) {
  const Case layer{"AllReduce", 2, DataType::kFLOAT, 8};
  for (const char* required : {"world_size", "reduce_op"}) {
    Attributes fields = attributes(layer, 0);
    fields.erase(required);
    expect_refusal(layer, fields, required);
  }
  Attributes fields = attributes(layer, 0);
  fields["reduce_op"] = "median";
  expect_refusal(layer, fields, "median");
  EXPECT_FALSE(build(onnx_model(layer, attributes(layer, 0))).empty()) << logger_.take();
}

TEST_F(Build, BadTensorsAreNamedInTensorRtsLog) {
  const Case boolean{"AllReduce", 2, DataType::kBOOL, 8};
  expect_refusal(boolean, attributes(boolean, 0), "does not support bool");
  const Case scatter{"ReduceScatter", 2, DataType::kFLOAT, 8, 1};
  Attributes fields = attributes(scatter, 0);
  fields["world_size"] = 3;
  expect_refusal(scatter, fields, "length 8, which does not divide");
}

}  // namespace
