// Drives plugins as TensorRT's runtime does, taking every liberty that its headers allow.
#pragma once

#include <NvInferRuntime.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

using Plugin = std::unique_ptr<nvinfer1::IPluginV3>;

// One layer's tensors.
struct Call {
  std::vector<nvinfer1::PluginTensorDesc> inputs, outputs;
  std::vector<void*> input_data, output_data;
};

// A context's plugin for one layer and profile. `changed` says that the tensors are not the last.
using Layer = std::function<bool(const Call& call, bool changed, cudaStream_t stream)>;
// An engine's plugin, which makes those.
using Attach = std::function<Layer(nvinfer1::IPluginResourceContext*)>;
// For each profile, the layers in the order in which they run.
using Engine = std::vector<std::vector<Attach>>;

// What deserialising does for one layer and profile. Null on failure.
Plugin restore(const std::string& operation, const std::string& state);
nvinfer1::IPluginV3OneRuntime& runtime(nvinfer1::IPluginV3& plugin);

// The saved plan `name`, which has one layer of each of `operations`.
Engine deserialize(const std::string& name, const std::vector<std::string>& operations,
                   int profiles = 1);
// The same from TensorRT-LLM's V2 plugins, over a group of `ranks`.
Engine deserialize_v2(const std::vector<std::string>& operations, int ranks);

// How a program and its TensorRT treat a context.
struct Habits {
  // Only the first profile's plugins come with the context. Another's come when it first runs.
  bool attaches_late = false;
  // Torch-TensorRT never looks at what enqueueV3 returns.
  bool drops_status = false;
};

// An execution context. Its address is its IPluginResourceContext, so no two live ones share that.
class Context final : nvinfer1::IPluginResourceContext {
 public:
  explicit Context(Engine engine, Habits habits = {}, int profile = 0);
  Context(const Context&) = delete;

  void set_profile(int profile) { profile_ = profile; }
  // Runs each layer with its call. No layer runs after one that fails.
  bool enqueue(const std::vector<Call>& calls, cudaStream_t stream = nullptr);

 private:
  nvinfer1::IGpuAllocator* getGpuAllocator() const noexcept override { return nullptr; }
  nvinfer1::IErrorRecorder* getErrorRecorder() const noexcept override { return nullptr; }
  const std::vector<Layer>& attached(int profile);

  Engine engine_;
  Habits habits_;
  int profile_;
  std::map<int, std::vector<Layer>> layers_;
  // The profile and tensors with which each layer last ran.
  std::map<size_t, std::pair<int, Call>> last_;
};
