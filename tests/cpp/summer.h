// An engine of two chained layers, ReduceScatter and AllGather, which together sum over two ranks.
#pragma once

#include "rank.h"

constexpr int kSummerWidth = 8;
constexpr int kSummerProfiles = 2;

// The plans that Build.Summers writes.
constexpr char kSummer[] = "summer";
constexpr char kSummerOfRank1[] = "summer_rank1";
// Ranks 0 and 1 of three.
constexpr char kSummerOfASubgroup[] = "summer_subgroup";
// No plan, but TensorRT-LLM's V2 plugins. They have no token.
constexpr char kSummerV2[] = "V2";

// One context of such an engine, with its tensors.
class Summer {
 public:
  // Deserialises `plan` and makes a context in `world`, which is current only meanwhile.
  Summer(const World& world, const std::string& plan, Habits habits = {}, int profile = 0,
         Place place = Place::kHost);
  // A further context of the same engine.
  Summer(const World& world, const Summer& first, Habits habits, int profile);

  // Runs on an input that is all `value`. Like a caching allocator, this never clears the output.
  bool run(float value, int rows = 4);
  // What every value of the last run's output is. Throws if they differ.
  float sum();

  // Gives the first layer one buffer as its input and its output.
  bool overlaps = false;
  // What the first layer of the last run left for the second's `after`.
  int32_t token();
  void set_profile(int profile) { context_->set_profile(profile); }

 private:
  Summer(const World& world, Engine engine, bool has_token, Habits habits, int profile,
         Place place);

  Engine engine_;
  bool has_token_;
  Device device_;
  void *input_, *piece_, *token_, *output_;
  int output_rows_ = 0;
  std::unique_ptr<Context> context_;
};

// Runs both at once, since each waits for the other. False if either is refused.
bool run_together(Summer& first, float first_value, Summer& second, float second_value,
                  int rows = 4);
