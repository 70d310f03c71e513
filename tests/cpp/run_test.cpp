// Plugins taken out of real engines and run through IPluginV3.
#include <gtest/gtest.h>

#include <cmath>

#include "setting.h"
#include "summer.h"

using namespace nvinfer1;

namespace {

// Multiples of 3, so that the scattering layers can divide them.
constexpr int kRowCounts[] = {3, kMaxRows, 9, 9};

// Captures a call and drops it, so that cuBLASLt loads its kernels while none waits for a peer.
void rehearse(Rank& rank) {
  constexpr int kRelaxedMode = 2;
  void* graph = nullptr;
  cuda("cuStreamBeginCapture_v2", rank.device.stream, kRelaxedMode);
  require(rank.enqueue(), "enqueue");
  cuda("cuStreamEndCapture", rank.device.stream, &graph);
  cuda("cuGraphDestroy", graph);
  rank.meet();
}

void run_every_case(Place place) {
  for (const Case& layer : all_cases()) {
    run_ranks(layer, place, [place](Rank& rank) {
      rank.attach(rank.layer.engine(rank.index));
      int seed = 0;
      for (int rows : kRowCounts) {
        rank.load(rows, ++seed);
        if (place != Place::kHost && rank.layer.is_gemm()) rehearse(rank);
        require(rank.enqueue(), "enqueue");
        rank.verify();
      }
    });
    if (testing::Test::HasFailure()) return;
  }
}

TEST(Host, EveryPluginMatchesTheReference) { run_every_case(Place::kHost); }

TEST(Host, SavedStateIsKeptAndChecked) {
  const Case layer = sharded_case(2);
  const std::string state = *saved_states(read_engine(layer.engine(0))).begin();
  const Plugin plugin = restore(layer.operation, state);
  ASSERT_NE(plugin, nullptr);
  const PluginField& saved = *runtime(*plugin).getFieldsToSerialize()->fields;
  EXPECT_EQ(std::string(static_cast<const char*>(saved.data), saved.length), state);

  const auto error_of = [&](const std::string& operation, const std::string& bytes) {
    return restore(operation, bytes) ? "no error" : std::string(mdtrt_last_error());
  };
  std::string flipped = state, newer = state;
  flipped[state.size() / 2] ^= 1;
  newer[8] += 1;
  EXPECT_PRED2(contains, error_of(layer.operation, flipped), "checksum");
  EXPECT_PRED2(contains, error_of(layer.operation, state.substr(0, 30)), "cut short");
  EXPECT_PRED2(contains, error_of(layer.operation, newer), "newer");
  EXPECT_PRED2(contains, error_of("AllGather", state), "AllReduceRmsNorm");
}

TEST(Host, AWeaklyTypedBuilderGetsOnlyTheNetworksTypes) {
  const int32_t ranks = 2;
  const PluginField list[] = {{"world_size", &ranks, PluginFieldType::kINT32, 1},
                              {"reduce_op", "sum", PluginFieldType::kCHAR, 3}};
  const PluginFieldCollection fields{2, list};
  const auto builder_side = [](const Plugin& plugin) {
    return static_cast<IPluginV3OneBuild*>(
        plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
  };
  const Plugin plugin(creator("AllReduce").createPlugin("layer", &fields, TensorRTPhase::kBUILD));
  DataType input = DataType::kHALF, output{};
  ASSERT_EQ(builder_side(plugin)->getOutputDataTypes(&output, 1, &input, 1), 0);
  const Plugin clone(plugin->clone());
  for (DataType type : {DataType::kFLOAT, DataType::kHALF, DataType::kINT8}) {
    DynamicPluginTensorDesc both[2] = {{{{1, {8}}, type}}, {{{1, {8}}, type}}};
    EXPECT_EQ(builder_side(clone)->supportsFormatCombination(0, both, 1, 1), type == input);
    both[0].desc.type = input;
    EXPECT_EQ(builder_side(clone)->supportsFormatCombination(1, both, 1, 1), type == input);
    EXPECT_EQ(builder_side(clone)->configurePlugin(both, 1, both + 1, 1) == 0, type == input);
    both[0].desc.format = TensorFormat::kCHW32;
    EXPECT_FALSE(builder_side(clone)->supportsFormatCombination(0, both, 1, 1));
  }
  EXPECT_PRED2(contains, mdtrt_last_error(), "output 0 is int8, but these inputs give fp16");
}

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    if (gpu_count() == 0) GTEST_SKIP() << "there is no CUDA driver or no GPU";
  }
  void TearDown() override { mdtrt_continue_after_errors(0); }

  // Captures one call in global mode, on all ranks at once, and gives the graph's executable.
  static void* capture(Rank& rank) {
    constexpr int kGlobalMode = 0;
    void *graph = nullptr, *runnable = nullptr;
    cuda("cuStreamBeginCapture_v2", rank.device.stream, kGlobalMode);
    rank.meet();
    EXPECT_TRUE(rank.enqueue()) << mdtrt_last_error();
    rank.meet();
    cuda("cuStreamEndCapture", rank.device.stream, &graph);
    rank.meet();
    cuda("cuGraphInstantiateWithFlags", &runnable, graph, 0ULL);
    cuda("cuGraphDestroy", graph);
    cuda("cuGraphUpload", runnable, rank.device.stream);
    return runnable;
  }

  // Replays a captured call on fresh data.
  static void replay(int ranks, bool warm_up) {
    run_ranks(sharded_case(ranks), Place::kGpu, [=](Rank& rank) {
      rank.attach(rank.layer.engine(rank.index));
      if (warm_up) {
        rank.load(6, 0);
        require(rank.enqueue(), "enqueue");
        rank.verify();
      }
      rank.load(6, 0);
      void* runnable = capture(rank);
      for (int seed = 1; seed <= 20; ++seed) {
        rank.load(6, seed);
        cuda("cuGraphLaunch", runnable, rank.device.stream);
        rank.verify();
      }
      cuda("cuGraphExecDestroy", runnable);
    });
  }
};

TEST_F(Gpu, EveryPluginMatchesTheReference) { run_every_case(Place::kGpu); }

TEST_F(Gpu, TheVeryFirstCallIsCaptured) { replay(4, false); }

TEST_F(Gpu, GraphsReplayOnFreshData) {
  for (int ranks : {2, 4, 8}) replay(ranks, true);
}

// As trtexec ends: with no call after the last replay, and sooner than the watcher looks.
TEST_F(Gpu, TheLauncherHearsOfAFaultInTheLastReplay) {
  const FaultFile faults;
  run_ranks(sharded_case(2), Place::kGpu, [&](Rank& rank) {
    rank.attach(rank.layer.engine(rank.index));
    rank.load(6, 0);
    require(rank.enqueue(), "enqueue");
    rank.verify();
    rank.load(rank.index == 0 ? 3 : 9, 0);
    void* runnable = capture(rank);
    EXPECT_EQ(faults.read(), "");
    rank.meet();
    cuda("cuGraphLaunch", runnable, rank.device.stream);
    rank.device.synchronize();
    rank.meet();
    cuda("cuGraphExecDestroy", runnable);
    rank.detach();
    EXPECT_PRED2(contains, faults.read(), "all ranks must make the same calls");
  });
}

TEST_F(Gpu, ARefusedCallGivesNanWhereTheEngineMustGoOn) {
  mdtrt_continue_after_errors(1);
  for (int rows : {3, 4}) {
    Summer summer(make_world(Place::kGpu, 0, 3, "alone"), kSummer, {}, 0, Place::kGpu);
    EXPECT_TRUE(summer.run(1, rows));
    EXPECT_TRUE(std::isnan(summer.sum()));
    EXPECT_NE(mdtrt_check(), MDTRT_OK);
    EXPECT_PRED2(contains, mdtrt_last_error(), rows == 3 ? "does not divide" : "has 3 ranks");
  }
}

TEST_F(Gpu, EachRankHasAContextOfItsOwn) {
  run_ranks(sharded_case(4), Place::kGpuOwnContext, [](Rank& rank) {
    rank.attach(rank.layer.engine(rank.index));
    void *own = nullptr, *after = nullptr;
    cuda("cuCtxGetCurrent", &own);
    // Odd ranks call with another context current, so the stream's must be the one used.
    void* current = rank.index % 2 ? rank.device.primary_context : own;
    for (int seed = 0; seed < 4; ++seed) {
      rank.load(6, seed);
      cuda("cuCtxSetCurrent", current);
      require(rank.enqueue(), "enqueue");
      cuda("cuCtxGetCurrent", &after);
      EXPECT_EQ(after, current);
      cuda("cuCtxSetCurrent", own);
      rank.verify();
    }
  });
}

TEST_F(Gpu, TensorRtRunsTheEngines) {
  // Another flavour or generation lays out its runtime differently from these headers.
  if (tensorrt_version() / 10000 != NV_TENSORRT_MAJOR ||
      dlsym(tensorrt(), "createInferBuilder_INTERNAL") == nullptr) {
    GTEST_SKIP() << "MDTRT_TEST_TENSORRT is not the TensorRT that built the engines";
  }
  Logger logger;
  auto* create = symbol<IRuntime*(ILogger*, int)>(tensorrt(), "createInferRuntime_INTERNAL");
  const auto load = [](IRuntime* runtime, const std::string& name) {
    const std::string plan = read_engine(name);
    return std::unique_ptr<ICudaEngine>(
        runtime ? runtime->deserializeCudaEngine(plan.data(), plan.size()) : nullptr);
  };
  if (const std::unique_ptr<IRuntime> trial(create(&logger, tensorrt_version()));
      !load(trial.get(), "stock")) {
    GTEST_SKIP() << "this TensorRT cannot load even a stock engine on this GPU: " << logger.take();
  }
  for (const Case& layer : all_cases()) {
    // These engines return dequantised values, and not the tensors that the reference describes.
    if (layer.quant != "none") continue;
    run_ranks(layer, Place::kGpu, [&](Rank& rank) {
      const std::unique_ptr<IRuntime> runtime(create(&logger, tensorrt_version()));
      const auto engine = load(runtime.get(), layer.engine(rank.index));
      require(engine != nullptr, "deserializeCudaEngine: " + logger.take());
      const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
      require(context != nullptr, "createExecutionContext: " + logger.take());
      for (int rows : kRowCounts) {
        rank.load(rows, rows);
        for (size_t i = 0; i < rank.inputs.size(); ++i) {
          if (rank.inputs[i].dims.empty()) continue;  // A constant of the engine.
          context->setInputShape(rank.inputs[i].name.c_str(), rank.inputs[i].desc().dims);
          context->setTensorAddress(rank.inputs[i].name.c_str(), rank.input_data[i]);
        }
        for (size_t i = 0; i < rank.outputs.size(); ++i) {
          context->setTensorAddress(rank.outputs[i].name.c_str(), rank.output_data[i]);
        }
        rank.meet();
        require(context->enqueueV3(rank.device.stream), "enqueueV3");
        rank.verify();
      }
    });
    if (HasFailure()) return;
  }
}

}  // namespace
