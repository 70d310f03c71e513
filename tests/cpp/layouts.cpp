// Compiled once for each layout of the registry and of V2 plugins.
#include <numeric>
#include <stdexcept>

#include "engine.h"

using namespace nvinfer1;

namespace {

// All that depends on the layout has internal linkage, or the linker would keep one of the two.
std::shared_ptr<IPluginV2DynamicExt> own(IPluginV2* plugin) {
  if (plugin == nullptr) throw std::runtime_error("no V2 plugin was made");
  return {static_cast<IPluginV2DynamicExt*>(plugin), [](IPluginV2* it) { it->destroy(); }};
}

}  // namespace

void* FIND_CREATOR(void* registry, const char* name, const char* plugin_namespace) {
  return static_cast<IPluginRegistry*>(registry)->getCreator(name, "1", plugin_namespace);
}

// Creates the plugin as Torch-TensorRT's fallback does, saves it and deserialises it.
Attach V2_PLUGIN(void* found, int ranks) {
  auto& creator = *static_cast<IPluginCreator*>(static_cast<IPluginCreatorInterface*>(found));
  std::vector<int32_t> group(ranks);
  std::iota(group.begin(), group.end(), 0);
  const PluginField field("group", group.data(), PluginFieldType::kINT32, ranks);
  const PluginFieldCollection fields{1, &field};
  const auto created = own(creator.createPlugin("layer", &fields));
  std::vector<char> state(created->getSerializationSize());
  created->serialize(state.data());
  const auto restored = own(creator.deserializePlugin("layer", state.data(), state.size()));
  return [restored](IPluginResourceContext*) -> Layer {
    const auto plugin = own(restored->clone());
    plugin->initialize();
    plugin->attachToContext(nullptr, nullptr, nullptr);
    return [plugin](const Call& call, bool changed, cudaStream_t stream) {
      const DynamicPluginTensorDesc in{call.inputs[0]}, out{call.outputs[0]};
      if (changed) plugin->configurePlugin(&in, 1, &out, 1);
      return plugin->enqueue(&in.desc, &out.desc, call.input_data.data(), call.output_data.data(),
                             nullptr, stream) == 0;
    };
  };
}
