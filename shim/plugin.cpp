// TensorRT's plugin interfaces over the Rust types Factory and TrtPlugin. These interfaces have one
// layout in every supported TensorRT. Rust catches its own panics and logs every failure.
#include <NvInferRuntime.h>

#include <cstddef>
#include <string>
#include <vector>

#include "mdtrt/src/bridge.rs.h"

namespace mdtrt {
namespace {

using namespace nvinfer1;

// Rust reads TensorRT's descriptions and fields in place.
static_assert(sizeof(RawDesc) == sizeof(PluginTensorDesc));
static_assert(offsetof(RawDesc, dims) == offsetof(PluginTensorDesc, dims.d));
static_assert(offsetof(RawDesc, type_code) == offsetof(PluginTensorDesc, type));
static_assert(sizeof(CField) == sizeof(PluginField));
static_assert(offsetof(CField, data) == offsetof(PluginField, data));
static_assert(offsetof(CField, type_code) == offsetof(PluginField, type));
static_assert(offsetof(CField, length) == offsetof(PluginField, length));

template <typename To, typename From>
rust::Slice<const To> view(const From* first, int32_t count) {
  static_assert(sizeof(To) == sizeof(From));
  if (first == nullptr || count <= 0) return {};
  return {reinterpret_cast<const To*>(first), static_cast<size_t>(count)};
}

int32_t status(bool ok) { return ok ? 0 : -1; }

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(rust::Box<Factory> factory)
      : factory_(std::move(factory)), about_(factory_->about()) {
    for (auto& field : about_.fields) {
      fields_.emplace_back(field.name.c_str(), nullptr, PluginFieldType{field.type_code}, 1);
    }
    collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
    name_ = about_.name.c_str();
    version_ = about_.version.c_str();
    namespace_ = about_.plugin_namespace.c_str();
    state_field_ = about_.state_field.c_str();
  }

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override;
  const PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override {
    factory_->name_was_read();
    return name_;
  }
  const char* getPluginVersion() const noexcept override {
    factory_->version_was_read();
    return version_;
  }
  const char* getPluginNamespace() const noexcept override { return namespace_; }

 private:
  friend class Plugin;

  rust::Box<Factory> factory_;
  About about_;
  std::vector<PluginField> fields_;
  PluginFieldCollection collection_;
  const char *name_, *version_, *namespace_, *state_field_;
};

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  // Takes over `layer`, which is null after a failure.
  static IPluginV3* wrap(const Creator& creator, TrtPlugin* layer) {
    return layer == nullptr ? nullptr : new Plugin(creator, rust::Box<TrtPlugin>::from_raw(layer));
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    switch (type) {
      case PluginCapabilityType::kCORE:
        return static_cast<IPluginV3OneCore*>(this);
      case PluginCapabilityType::kBUILD:
        return static_cast<IPluginV3OneBuild*>(this);
      case PluginCapabilityType::kRUNTIME:
        return static_cast<IPluginV3OneRuntime*>(this);
    }
    return nullptr;
  }
  IPluginV3* clone() noexcept override { return wrap(creator_, layer_->duplicate()); }

  const char* getPluginName() const noexcept override { return creator_.name_; }
  const char* getPluginVersion() const noexcept override { return creator_.version_; }
  const char* getPluginNamespace() const noexcept override { return creator_.namespace_; }

  int32_t getNbOutputs() const noexcept override { return layer_->output_count(); }
  const char* getTimingCacheID() noexcept override { return layer_->summary(); }
  const char* getMetadataString() noexcept override { return layer_->summary(); }

  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override {
    return status(layer_->output_types(
        view<int32_t>(inputs, input_count),
        {reinterpret_cast<int32_t*>(outputs), static_cast<size_t>(output_count)}));
  }

  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t output_count,
                          IExprBuilder& builder) noexcept override {
    std::vector<RawDesc> known(input_count);
    for (int32_t i = 0; i < input_count; ++i) {
      known[i].dim_count = inputs[i].nbDims;
      for (int32_t axis = 0; axis < inputs[i].nbDims; ++axis) {
        const IDimensionExpr& dim = *inputs[i].d[axis];
        known[i].dims[axis] = dim.isConstant() ? dim.getConstantValue() : -1;
      }
    }
    rust::Vec<OutputDim> rules;
    if (!layer_->output_dims({known.data(), known.size()}, output_count, rules)) return -1;
    const auto apply = [&](DimensionOperation op, const IDimensionExpr* dim, int64_t factor) {
      return factor == 1 ? dim : builder.operation(op, *dim, *builder.constant(factor));
    };
    for (int32_t i = 0; i < output_count; ++i) outputs[i].nbDims = 0;
    for (const OutputDim& rule : rules) {
      const auto* dim = rule.is_constant ? builder.constant(rule.times)
                                         : apply(DimensionOperation::kPROD,
                                                 inputs[rule.input].d[rule.axis], rule.times);
      DimsExprs& output = outputs[rule.output];
      output.d[output.nbDims++] = apply(DimensionOperation::kFLOOR_DIV, dim, rule.over);
    }
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors,
                                 int32_t input_count, int32_t) noexcept override {
    std::vector<int32_t> types;
    for (int32_t i = 0; i <= position; ++i) types.push_back(int32_t(tensors[i].desc.type));
    return tensors[position].desc.format == TensorFormat::kLINEAR &&
           layer_->supports_last({types.data(), types.size()}, input_count);
  }

  int32_t configurePlugin(const DynamicPluginTensorDesc* inputs, int32_t input_count,
                          const DynamicPluginTensorDesc* outputs,
                          int32_t output_count) noexcept override {
    return onShapeChange(known(inputs, input_count).data(), input_count,
                         known(outputs, output_count).data(), output_count);
  }

  int32_t onShapeChange(const PluginTensorDesc* inputs, int32_t input_count,
                        const PluginTensorDesc* outputs, int32_t output_count) noexcept override {
    return status(layer_->configure(view<RawDesc>(inputs, input_count),
                                    view<RawDesc>(outputs, output_count)));
  }

  int32_t enqueue(const PluginTensorDesc* input_descs, const PluginTensorDesc* output_descs,
                  const void* const* inputs, void* const* outputs, void*,
                  cudaStream_t stream) noexcept override {
    const int32_t input_count = layer_->input_count();
    const int32_t output_count = layer_->output_count();
    return status(
        layer_->enqueue(view<RawDesc>(input_descs, input_count), view<size_t>(inputs, input_count),
                        view<RawDesc>(output_descs, output_count),
                        view<size_t>(outputs, output_count), reinterpret_cast<size_t>(stream)));
  }

  IPluginV3* attachToContext(IPluginResourceContext* context) noexcept override {
    return wrap(creator_, layer_->attach(reinterpret_cast<size_t>(context)));
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &saved_; }

 private:
  Plugin(const Creator& creator, rust::Box<TrtPlugin> layer)
      : creator_(creator),
        layer_(std::move(layer)),
        state_(creator.state_field_, layer_->state().data(), PluginFieldType::kUNKNOWN,
               static_cast<int32_t>(layer_->state().size())) {}

  // A dynamic dimension is known when the profile allows only one value.
  static std::vector<PluginTensorDesc> known(const DynamicPluginTensorDesc* tensors,
                                             int32_t count) {
    std::vector<PluginTensorDesc> descs;
    for (const auto* tensor = tensors; tensor != tensors + count; ++tensor) {
      Dims& dims = descs.emplace_back(tensor->desc).dims;
      for (int32_t axis = 0; axis < dims.nbDims && axis < tensor->min.nbDims; ++axis) {
        const int64_t least = tensor->min.d[axis];
        if (dims.d[axis] < 0 && least == tensor->max.d[axis]) dims.d[axis] = least;
      }
    }
    return descs;
  }

  const Creator& creator_;
  rust::Box<TrtPlugin> layer_;
  PluginField state_;
  PluginFieldCollection saved_{1, &state_};
};

IPluginV3* Creator::createPlugin(const char* name, const PluginFieldCollection* fields,
                                 TensorRTPhase phase) noexcept {
  const auto given = fields == nullptr ? rust::Slice<const CField>()
                                       : view<CField>(fields->fields, fields->nbFields);
  return Plugin::wrap(*this, factory_->create(name, given, phase == TensorRTPhase::kBUILD));
}

}  // namespace

AnyCreator* new_creator(rust::Box<Factory> factory) noexcept {
  IPluginCreatorInterface* creator = new Creator(std::move(factory));
  return reinterpret_cast<AnyCreator*>(creator);
}

}  // namespace mdtrt
