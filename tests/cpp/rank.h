// Ranks as threads, each driving a plugin as an execution context would.
#pragma once

#include <mdtrt.h>

#include <barrier>
#include <functional>

#include "cases.h"
#include "device.h"
#include "engine.h"

using World = std::shared_ptr<mdtrt_world>;

// `rank` may be MDTRT_RANK_FROM_ENGINE.
World make_world(Place place, int rank, int size, const char* rendezvous = nullptr);
// A rendezvous that no other job has.
std::string new_job_name();
// A world for each rank of a new job.
std::vector<World> make_job(Place place, int size);

// On one GPU, a kernel that waits for a peer blocks that peer's allocations and copies. So all
// ranks meet after `load` and again in `verify`, and between the two they only launch.
class Rank {
 public:
  Rank(const Case& layer, int index, Device& device, std::barrier<>& all);

  // What deserialising `engine` and making a context do, in the current world.
  void attach(const std::string& engine);
  // What destroying both does.
  void detach() { context_.reset(); }
  // Uploads fresh inputs, and spoils the outputs. The addresses change only with `rows`.
  void load(int rows, int seed);
  // False if the plugin refuses the shapes or the call.
  bool enqueue();
  void verify();
  void meet() { all_.arrive_and_wait(); }

  const Case& layer;
  const int index;
  Device& device;
  std::vector<Tensor> inputs, outputs;
  std::vector<void*> input_data, output_data;

 private:
  std::barrier<>& all_;
  std::unique_ptr<Context> context_;
  int rows_ = -1;
};

// Runs `body` on a thread per rank, each with its world current, and fails the test if any throws.
void run_ranks(const Case& layer, Place place, const std::function<void(Rank&)>& body);
