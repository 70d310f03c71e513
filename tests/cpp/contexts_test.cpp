// Each execution context meets its own counterpart on the other rank, and no other.
#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "summer.h"

namespace {

// Rank 0 starts both its contexts at once, and rank 1 answers one after the other. On one channel
// the calls would collide, and on swapped ones the sums would be 21 and 12.
void expect_apart(Summer& a0, Summer& b0, Summer& a1, Summer& b1) {
  for (bool b_is_first : {true, false}) {
    auto a = std::async(std::launch::async, [&] { return a0.run(1); });
    auto b = std::async(std::launch::async, [&] { return b0.run(10); });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    EXPECT_TRUE(b_is_first ? b1.run(20) && a1.run(2) : a1.run(2) && b1.run(20))
        << mdtrt_last_error();
    EXPECT_TRUE(a.get() && b.get());
    EXPECT_EQ((std::vector{a0.sum(), a1.sum(), b0.sum(), b1.sum()}),
              (std::vector<float>{3, 3, 30, 30}));
    EXPECT_EQ(mdtrt_check(), MDTRT_OK) << mdtrt_last_error();
  }
}

TEST(Contexts, AChainSumsAndItsTokenIsZero) {
  const std::vector<World> job = make_job(Place::kHost, 2);
  Summer first(job[0], kSummer), second(job[1], kSummer);
  for (int rows : {4, kMaxRows}) {
    ASSERT_TRUE(run_together(first, rows, second, 0.5, rows));
    EXPECT_EQ((std::vector{first.sum(), second.sum()}), std::vector(2, rows + 0.5f));
    EXPECT_EQ((std::vector{first.token(), second.token()}), std::vector(2, 0));
  }
}

// As Triton does for each instance of a model.
TEST(Contexts, OnePlanIsDeserialisedTwice) {
  for (const char* plan : {kSummer, kSummerV2}) {
    SCOPED_TRACE(plan);
    const std::vector<World> job = make_job(Place::kHost, 2);
    Summer a0(job[0], plan), b0(job[0], plan), a1(job[1], plan), b1(job[1], plan);
    expect_apart(a0, b0, a1, b1);
  }
}

TEST(Contexts, EachHasAProfileOfItsOwn) {
  for (bool is_late : {false, true}) {
    SCOPED_TRACE(is_late);
    const Habits habits{.attaches_late = is_late};
    const std::vector<World> job = make_job(Place::kHost, 2);
    Summer a0(job[0], kSummer, habits, 0), b0(job[0], a0, habits, 1);
    Summer a1(job[1], kSummer, habits, 0), b1(job[1], a1, habits, 1);
    expect_apart(a0, b0, a1, b1);
  }
}

// Late plugins are attached on whichever thread runs them, where no world is current.
TEST(Contexts, AContextKeepsItsChannelAndWorldWhenItChangesProfile) {
  for (bool is_late : {false, true}) {
    SCOPED_TRACE(is_late);
    const Habits habits{.attaches_late = is_late};
    const std::vector<World> job = make_job(Place::kHost, 2);
    Summer a0(job[0], kSummer, habits, 0), b0(job[0], a0, habits, 0);
    Summer a1(job[1], kSummer, habits, 0), b1(job[1], a1, habits, 0);
    // One at a time, so that the ranks are on different profiles too.
    for (Summer* summer : {&b1, &a1, &a0, &b0}) {
      summer->set_profile(1);
      expect_apart(a0, b0, a1, b1);
    }
  }
}

TEST(Contexts, OneThatIsMadeAgainTakesItsOldPlace) {
  const std::vector<World> job = make_job(Place::kHost, 2);
  auto a0 = std::make_unique<Summer>(job[0], kSummer);
  Summer b0(job[0], kSummer), a1(job[1], kSummer), b1(job[1], kSummer);
  expect_apart(*a0, b0, a1, b1);
  a0.reset();
  a0 = std::make_unique<Summer>(job[0], kSummer, Habits{.attaches_late = true}, 1);
  expect_apart(*a0, b0, a1, b1);
}

}  // namespace
