#include "summer.h"

#include <cstring>
#include <future>

using namespace nvinfer1;

namespace {

constexpr size_t kBytes = kMaxRows * kSummerWidth * sizeof(float);

Engine summer_engine(const std::string& plan) {
  const std::vector<std::string> operations{"ReduceScatter", "AllGather"};
  return plan == kSummerV2 ? deserialize_v2(operations, 2)
                           : deserialize(plan, operations, kSummerProfiles);
}

}  // namespace

Summer::Summer(const World& world, const std::string& plan, Habits habits, int profile, Place place)
    : Summer(world, summer_engine(plan), plan != kSummerV2, habits, profile, place) {}

Summer::Summer(const World& world, const Summer& first, Habits habits, int profile)
    : Summer(world, first.engine_, first.has_token_, habits, profile, Place::kHost) {}

Summer::Summer(const World& world, Engine engine, bool has_token, Habits habits, int profile,
               Place place)
    : engine_(std::move(engine)), has_token_(has_token), device_(place, 0) {
  for (void** buffer : {&input_, &piece_, &token_, &output_}) {
    *buffer = device_.allocate(kBytes);
    device_.write(*buffer, std::string(kBytes, '\x7b'));
  }
  mdtrt_world_set_current(world.get());
  context_ = std::make_unique<Context>(engine_, habits, profile);
  mdtrt_world_set_current(nullptr);
}

bool Summer::run(float value, int rows) {
  const std::vector<float> values(rows * kSummerWidth, value);
  device_.write(input_,
                {reinterpret_cast<const char*>(values.data()), values.size() * sizeof value});
  const auto floats = [](int count) {
    return PluginTensorDesc{{2, {count, kSummerWidth}}, DataType::kFLOAT};
  };
  // TensorRT's division floors silently.
  output_rows_ = rows / 2 * 2;
  void* piece = overlaps ? input_ : piece_;
  Call scatter{{floats(rows)}, {floats(rows / 2)}, {input_}, {piece}};
  Call gather{{floats(rows / 2)}, {floats(output_rows_)}, {piece}, {output_}};
  if (has_token_) {
    scatter.outputs.push_back(gather.inputs.emplace_back(Dims{1, {1}}, DataType::kINT32));
    scatter.output_data.push_back(gather.input_data.emplace_back(token_));
  }
  return context_->enqueue({scatter, gather}, device_.stream);
}

float Summer::sum() {
  const std::string bytes = device_.read(output_, output_rows_ * kSummerWidth * sizeof(float));
  require(bytes.ends_with(bytes.substr(0, bytes.size() - sizeof(float))), "the outputs differ");
  float value = 0;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

int32_t Summer::token() {
  int32_t value = 0;
  std::memcpy(&value, device_.read(token_, sizeof value).data(), sizeof value);
  return value;
}

bool run_together(Summer& first, float first_value, Summer& second, float second_value, int rows) {
  auto other = std::async(std::launch::async, [&] { return second.run(second_value, rows); });
  const bool is_accepted = first.run(first_value, rows);
  return other.get() && is_accepted;
}
