#include "engine.h"

#include <algorithm>

#include "tensorrt.h"

using namespace nvinfer1;

Attach old_v2_plugin(void* creator, int ranks);
Attach new_v2_plugin(void* creator, int ranks);
extern "C" bool initTrtLlmPlugins(void* logger, const char* plugin_namespace);

namespace {

bool have_equal_tensors(const Call& first, const Call& second) {
  const auto equal = [](const PluginTensorDesc& a, const PluginTensorDesc& b) {
    return a.type == b.type &&
           std::equal(a.dims.d, a.dims.d + a.dims.nbDims, b.dims.d, b.dims.d + b.dims.nbDims);
  };
  return first.input_data == second.input_data && first.output_data == second.output_data &&
         std::ranges::equal(first.inputs, second.inputs, equal) &&
         std::ranges::equal(first.outputs, second.outputs, equal);
}

Layer attach(IPluginV3& restored, IPluginResourceContext* context) {
  const std::shared_ptr<IPluginV3> plugin(runtime(restored).attachToContext(context));
  require(plugin != nullptr, "attachToContext");
  require(runtime(*plugin).setTactic(0) == 0, "setTactic");
  return [plugin](const Call& call, bool changed, cudaStream_t stream) {
    const auto& [in, out, in_data, out_data] = call;
    IPluginV3OneRuntime& layer = runtime(*plugin);
    return (!changed || layer.onShapeChange(in.data(), in.size(), out.data(), out.size()) == 0) &&
           layer.enqueue(in.data(), out.data(), in_data.data(), out_data.data(), nullptr, stream) ==
               0;
  };
}

}  // namespace

Plugin restore(const std::string& operation, const std::string& state) {
  const PluginField field("state", state.data(), PluginFieldType::kUNKNOWN, state.size());
  const PluginFieldCollection fields{1, &field};
  return Plugin(creator(operation).createPlugin("layer", &fields, TensorRTPhase::kRUNTIME));
}

IPluginV3OneRuntime& runtime(IPluginV3& plugin) {
  return *static_cast<IPluginV3OneRuntime*>(
      plugin.getCapabilityInterface(PluginCapabilityType::kRUNTIME));
}

Engine deserialize(const std::string& name, const std::vector<std::string>& operations,
                   int profiles) {
  const std::set<std::string> states = saved_states(read_engine(name));
  require(states.size() == operations.size(), name + " has another number of layers");
  Engine engine(profiles);
  for (const std::string& operation : operations) {
    const auto state =
        std::ranges::find_if(states, [&](auto& it) { return contains(it, operation); });
    require(state != states.end(), name + " has no " + operation);
    for (std::vector<Attach>& layers : engine) {
      const std::shared_ptr<IPluginV3> plugin = restore(operation, *state);
      require(plugin != nullptr, "createPlugin");
      layers.push_back([plugin](auto* context) { return attach(*plugin, context); });
    }
  }
  return engine;
}

Engine deserialize_v2(const std::vector<std::string>& operations, int ranks) {
  const auto make = has_old_layout() ? old_v2_plugin : new_v2_plugin;
  require(initTrtLlmPlugins(nullptr, "tensorrt_llm"), "initTrtLlmPlugins");
  Engine engine(1);
  for (const std::string& operation : operations) {
    engine[0].push_back(make(find_creator(operation, "tensorrt_llm"), ranks));
  }
  return engine;
}

Context::Context(Engine engine, Habits habits, int profile)
    : engine_(std::move(engine)), habits_(habits), profile_(profile) {
  attached(profile);
  for (size_t other = 0; other < engine_.size() && !habits.attaches_late; ++other) attached(other);
}

const std::vector<Layer>& Context::attached(int profile) {
  const auto [layers, is_new] = layers_.try_emplace(profile);
  if (is_new) {
    for (const Attach& attach : engine_.at(profile)) layers->second.push_back(attach(this));
  }
  return layers->second;
}

bool Context::enqueue(const std::vector<Call>& calls, cudaStream_t stream) {
  const std::vector<Layer>& layers = attached(profile_);
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto last = last_.extract(i);
    const bool is_repeat = last && last.mapped().first == profile_ &&
                           have_equal_tensors(last.mapped().second, calls.at(i));
    if (!layers[i](calls.at(i), !is_repeat, stream)) return habits_.drops_status;
    last_[i] = {profile_, calls[i]};
  }
  return true;
}
