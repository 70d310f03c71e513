// A failure cannot pass for a result, whatever the program does with TensorRT's status.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <future>

#include "setting.h"
#include "summer.h"

using namespace nvinfer1;

namespace {

constexpr Habits kCareless{.drops_status = true};

class Failures : public testing::Test {
 protected:
  void TearDown() override {
    mdtrt_continue_after_errors(0);
    EXPECT_EQ(failure(), "none") << "a failure has outlived its world";
  }

  static std::string failure() { return mdtrt_check() == MDTRT_OK ? "none" : mdtrt_last_error(); }
};

// A way to start a rank wrongly, which shows before it meets another.
struct BadLaunch {
  const char* plan;
  int rank, size;
  const char* cause;

  World world() const { return make_world(Place::kHost, rank, size, size ? "alone" : nullptr); }
};

constexpr BadLaunch kBadLaunches[] = {
    {kSummer, 0, 3, "world_size 2, but the job has 3 ranks"},
    {kSummerOfRank1, 0, 2, "shard of rank 1, but this process is rank 0"},
    {kSummerOfASubgroup, 2, 3, "rank 2 is not in the group [0, 1]"},
    {kSummer, MDTRT_RANK_FROM_LAUNCHER, 0, "no launcher gave this process a rank"},
    {kSummerV2, 0, 3, "world_size 2, but the job has 3 ranks"},
    {kSummerV2, MDTRT_RANK_FROM_LAUNCHER, 0, "no launcher gave this process a rank"},
};

// A call that a rank of a working job gets wrong. onShapeChange sees the first, enqueue the second.
struct BadCall {
  const char* plan;
  int rows;
  bool overlaps;
  const char* cause;
};

constexpr BadCall kBadCalls[] = {
    {kSummer, 3, false, "length 3, which does not divide"},
    {kSummer, 4, true, "overlaps"},
    {kSummerV2, 3, false, "length 3, which does not divide"},
    {kSummerV2, 4, true, "overlaps"},
};

TEST_F(Failures, ABadLaunchStopsTheEngineAndFailsTheCheck) {
  for (const BadLaunch& launch : kBadLaunches) {
    for (bool drops_status : {false, true}) {
      SCOPED_TRACE(launch.plan);
      Summer summer(launch.world(), launch.plan, {.drops_status = drops_status});
      EXPECT_EQ(failure(), "none");
      EXPECT_EQ(summer.run(1), drops_status);
      EXPECT_FALSE(std::isnan(summer.sum())) << "the last layer ran";
      EXPECT_PRED2(contains, failure(), launch.cause);
    }
  }
}

TEST_F(Failures, ABadLaunchGivesNanWhereTheEngineMustGoOn) {
  mdtrt_continue_after_errors(1);
  for (const BadLaunch& launch : kBadLaunches) {
    SCOPED_TRACE(launch.plan);
    Summer summer(launch.world(), launch.plan);
    for (int call = 0; call < 2; ++call) {
      EXPECT_TRUE(summer.run(1, 4 + 2 * call));
      EXPECT_TRUE(std::isnan(summer.sum()));
      EXPECT_PRED2(contains, failure(), launch.cause);
    }
  }
}

TEST_F(Failures, ABadCallLeavesTheLastResultAndFailsTheCheck) {
  for (const BadCall& call : kBadCalls) {
    SCOPED_TRACE(call.plan);
    const std::vector<World> job = make_job(Place::kHost, 2);
    Summer wrong(job[0], call.plan, kCareless), other(job[1], call.plan);
    ASSERT_TRUE(run_together(wrong, 1, other, 2));
    EXPECT_EQ(failure(), "none");
    wrong.overlaps = call.overlaps;
    wrong.run(10, call.rows);
    EXPECT_EQ(wrong.sum(), 3);
    EXPECT_PRED2(contains, failure(), call.cause);

    // Its next request must not be summed with the one that it was refused.
    wrong.overlaps = false;
    EXPECT_FALSE(run_together(wrong, 10, other, 20));
    EXPECT_NE(wrong.sum(), 30);
    EXPECT_NE(other.sum(), 30);
    EXPECT_PRED2(contains, failure(), call.cause);
  }
}

TEST_F(Failures, ABadCallGivesNanOnEveryRankWhereTheEngineMustGoOn) {
  mdtrt_continue_after_errors(1);
  for (const BadCall& call : kBadCalls) {
    SCOPED_TRACE(call.plan);
    std::vector<World> job = make_job(Place::kHost, 2);
    auto wrong = std::make_unique<Summer>(job[0], call.plan, kCareless);
    Summer other(job[1], call.plan, kCareless);
    run_together(*wrong, 1, other, 2);
    ASSERT_EQ(other.sum(), 3);
    auto waiting = std::async(std::launch::async, [&] { other.run(20); });
    wrong->overlaps = call.overlaps;
    wrong->run(10, call.rows);
    waiting.get();
    EXPECT_TRUE(std::isnan(wrong->sum()) && std::isnan(other.sum()));
    EXPECT_PRED2(contains, failure(), call.cause);

    // Its next call must not pass for the one that the other rank was waiting for.
    wrong->overlaps = false;
    run_together(*wrong, 10, other, 20);
    EXPECT_TRUE(std::isnan(wrong->sum()) && std::isnan(other.sum()));

    // With its world gone, what is left is the other rank's own error.
    wrong.reset(), job[0].reset();
    EXPECT_PRED2(contains, failure(), "rank 0 has failed");
    EXPECT_PRED2(contains, failure(), call.cause);
  }
}

TEST_F(Failures, TheRankThatWaitsForABadLaunchGetsNanAndAnError) {
  mdtrt_continue_after_errors(1);
  const Setting patience("MDTRT_CONNECT_TIMEOUT", "0.3");
  std::vector<World> job = make_job(Place::kHost, 2);
  auto wrong = std::make_unique<Summer>(job[0], kSummerOfRank1);
  Summer other(job[1], kSummerOfRank1);
  EXPECT_TRUE(run_together(*wrong, 1, other, 2));
  EXPECT_TRUE(std::isnan(wrong->sum()) && std::isnan(other.sum()));
  wrong.reset(), job[0].reset();
  EXPECT_PRED2(contains, failure(), "MDTRT_CONNECT_TIMEOUT");
}

TEST_F(Failures, RebindingForgetsARefusal) {
  const World world = kBadLaunches[0].world();
  Summer summer(world, kSummer);
  ASSERT_FALSE(summer.run(1));
  mdtrt_world_config config = MDTRT_WORLD_CONFIG_INIT;
  const std::string name = new_job_name();
  config.memory = MDTRT_MEMORY_HOST, config.rank = 0, config.size = 2;
  config.rendezvous = name.c_str();
  ASSERT_EQ(mdtrt_world_rebind(world.get(), &config), MDTRT_OK);
  Summer other(make_world(Place::kHost, 1, 2, name.c_str()), kSummer);
  ASSERT_TRUE(run_together(summer, 1, other, 2));
  EXPECT_EQ(summer.sum(), 3);
  EXPECT_EQ(failure(), "none");
}

TEST_F(Failures, AnAbortEndsAWaitAndReachesTheOtherRank) {
  for (bool has_met : {false, true}) {
    const std::vector<World> job = make_job(Place::kHost, 2);
    Summer first(job[0], kSummer), second(job[1], kSummer);
    ASSERT_TRUE(!has_met || run_together(first, 1, second, 2));
    auto waiting = std::async(std::launch::async, [&] {
      return first.run(1) ? "no error" : std::string(mdtrt_last_error());
    });
    ASSERT_EQ(waiting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
    ASSERT_EQ(mdtrt_world_abort(job[0].get(), "the user gave up"), MDTRT_OK);
    EXPECT_PRED2(contains, waiting.get(), "the user gave up");
    EXPECT_EQ(mdtrt_check(), MDTRT_ERROR_GROUP_FAILED);
    EXPECT_FALSE(first.run(1));
    if (!has_met) continue;
    EXPECT_FALSE(second.run(2));
    EXPECT_PRED2(contains, mdtrt_last_error(), "rank 0 has failed: the user gave up");
  }
}

TEST_F(Failures, TheLauncherHearsOfARefusalOnce) {
  const FaultFile faults;
  Summer summer(kBadLaunches[0].world(), kSummer, kCareless);
  EXPECT_EQ(faults.read(), "");
  summer.run(1), summer.run(1);
  EXPECT_PRED2(contains, faults.read(), kBadLaunches[0].cause);
  EXPECT_EQ(std::ranges::count(faults.read(), '\n'), 1);
}

// The launcher's world lasts as long as the process, so this takes a process of its own.
TEST_F(Failures, AProgramWithNoWorldIsCheckedToo) {
  const auto program = [] {
    Summer(nullptr, kSummerV2, kCareless).run(1, 3);
    fprintf(stderr, "check: %s\n", failure().c_str());
    exit(0);
  };
  EXPECT_EXIT(program(), testing::ExitedWithCode(0), "check: .*does not divide");
}

// INT8 calibration runs the builder's own plugins. The engine of buildEngineWithConfig may hold
// their clones, and attach those to its contexts. The warning comes once in a process.
TEST_F(Failures, ABuildersPluginGivesNanAndWarnsOnce) {
  const auto program = [](bool has_context) {
    const World world = make_world(Place::kHost, 0, 2, "alone");
    mdtrt_world_set_current(world.get());
    const int32_t ranks = 2;
    const PluginField field("world_size", &ranks, PluginFieldType::kINT32, 1);
    const PluginFieldCollection fields{1, &field};
    Plugin plugin(creator("Broadcast").createPlugin("layer", &fields, TensorRTPhase::kBUILD));
    if (has_context) plugin.reset(runtime(*Plugin(plugin->clone())).attachToContext(nullptr));
    const PluginTensorDesc desc{{1, {1}}, DataType::kFLOAT};
    require(runtime(*plugin).onShapeChange(&desc, 1, &desc, 1) == 0, "onShapeChange");
    for (int call = 0; call < 2; ++call) {
      float x = 1, y = 1;
      void *input = &x, *output = &y;
      const int status = runtime(*plugin).enqueue(&desc, &desc, &input, &output, nullptr, nullptr);
      fprintf(stderr, "%d %d %s;", status, std::isnan(y), failure().c_str());
    }
    exit(0);
  };
  for (bool has_context : {false, true}) {
    EXPECT_EXIT(program(has_context), testing::ExitedWithCode(0),
                "^.mdtrt. warn: a builder ran [^\n]* deserialise [^\n]* calibrate [^\n]*\n"
                "0 1 none;0 1 none;$");
  }
}

}  // namespace
