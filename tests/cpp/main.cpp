// Build.* writes engines with a real builder, and the other tests read them.
//
//   MDTRT_TEST_ENGINES   the folder for the engines
//   MDTRT_TEST_TENSORRT  the TensorRT library; after Build.*, a lean one will do
//   MDTRT_TEST_PARSER    its ONNX parser, for Build.* only
#include <gtest/gtest.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // A rank that fails must not leave the others waiting for long.
  setenv("MDTRT_TIMEOUT", "60", 0);
  setenv("MDTRT_CONNECT_TIMEOUT", "60", 0);
  // Ranks that share a GPU wait for each other, so their streams must not share a queue.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  // A test that needs a fresh process gets one, and not a fork.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
