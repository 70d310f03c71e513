#include "rank.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>
#include <utility>

World make_world(Place place, int rank, int size, const char* rendezvous) {
  mdtrt_world_config config = MDTRT_WORLD_CONFIG_INIT;
  config.memory = place == Place::kHost ? MDTRT_MEMORY_HOST : MDTRT_MEMORY_GPU;
  config.rank = rank;
  config.size = size;
  config.rendezvous = rendezvous;
  mdtrt_world* world = nullptr;
  require(mdtrt_world_create(&config, &world) == MDTRT_OK, "mdtrt_world_create");
  return {world, mdtrt_world_destroy};
}

std::string new_job_name() {
  static int jobs = 0;
  return "test-" + std::to_string(getpid()) + "-" + std::to_string(++jobs);
}

std::vector<World> make_job(Place place, int size) {
  const std::string name = new_job_name();
  std::vector<World> worlds;
  for (int rank = 0; rank < size; ++rank) {
    worlds.push_back(make_world(place, rank, size, name.c_str()));
  }
  return worlds;
}

Rank::Rank(const Case& layer, int index, Device& device, std::barrier<>& all)
    : layer(layer), index(index), device(device), all_(all) {}

void Rank::attach(const std::string& engine) {
  context_ = std::make_unique<Context>(deserialize(engine, {layer.operation}));
}

void Rank::load(int rows, int seed) {
  inputs = make_inputs(layer, index, rows, seed);
  outputs = expected_outputs(layer, index, rows, seed);
  if (std::exchange(rows_, rows) != rows) {
    input_data = output_data = {};
    for (const Tensor& tensor : inputs)
      input_data.push_back(device.allocate(tensor.size_in_bytes()));
    for (const Tensor& tensor : outputs)
      output_data.push_back(device.allocate(tensor.size_in_bytes()));
  }
  for (size_t i = 0; i < inputs.size(); ++i) device.write(input_data[i], inputs[i].bytes());
  for (size_t i = 0; i < outputs.size(); ++i) {
    device.write(output_data[i], std::string(outputs[i].size_in_bytes(), '\x7b'));
  }
  meet();
}

bool Rank::enqueue() {
  Call call{{}, {}, input_data, output_data};
  for (const Tensor& tensor : inputs) call.inputs.push_back(tensor.desc());
  for (const Tensor& tensor : outputs) call.outputs.push_back(tensor.desc());
  return context_->enqueue({call}, device.stream);
}

void Rank::verify() {
  device.synchronize();
  meet();
  require(mdtrt_check() == MDTRT_OK, "mdtrt_check");
  std::vector<std::string> actual;
  for (size_t i = 0; i < outputs.size(); ++i) {
    actual.push_back(device.read(output_data[i], outputs[i].size_in_bytes()));
  }
  check_outputs(layer, outputs, actual);
}

void run_ranks(const Case& layer, Place place, const std::function<void(Rank&)>& body) {
  std::vector<World> worlds = layer.sharded
                                  ? std::vector{make_world(place, MDTRT_RANK_FROM_ENGINE, 0)}
                                  : make_job(place, layer.ranks);
  std::barrier<> all(layer.ranks), finished(layer.ranks);
  std::vector<std::jthread> threads;
  for (int index = 0; index < layer.ranks; ++index) {
    threads.emplace_back([&, index, world = worlds[index % worlds.size()]]() mutable {
      std::unique_ptr<Device> device;
      try {
        device = std::make_unique<Device>(place, index);
        require(mdtrt_world_set_current(world.get()) == MDTRT_OK, "mdtrt_world_set_current");
        Rank rank(layer, index, *device, all);
        body(rank);
        const char* chosen = std::getenv("MDTRT_TRANSPORT");
        const char* on_gpu = chosen ? chosen : "peer";
        EXPECT_STREQ(mdtrt_world_transport(world.get()), place == Place::kHost ? "host" : on_gpu);
      } catch (const std::exception& error) {
        ADD_FAILURE() << layer.name() << ", rank " << index << ": " << error.what();
      }
      all.arrive_and_drop();
      // The worlds end before the contexts that they used.
      mdtrt_world_set_current(nullptr);
      finished.arrive_and_wait();
      if (index == 0) worlds.clear();
      world.reset();
      finished.arrive_and_wait();
    });
  }
}
