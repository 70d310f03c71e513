// The TensorRT under test, opened at run time, and the folder of engines.
#pragma once

#include <NvInferRuntime.h>
#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>

// Throws, which fails the test, unless `ok`. The message ends with mdtrt's last error.
void require(bool ok, const std::string& what);

bool contains(const std::string& text, const std::string& part);

// The library that an environment variable names.
void* open_library(const char* variable);

template <typename Function>
Function* symbol(void* library, const char* name) {
  void* address = dlsym(library, name);
  require(address != nullptr, std::string("no symbol ") + name);
  return reinterpret_cast<Function*>(address);
}

// MDTRT_TEST_TENSORRT, with the plugins registered.
void* tensorrt();
int tensorrt_version();
// Whether its registry and its V2 plugins are laid out as in TensorRT 10.
bool has_old_layout();
void* find_creator(const std::string& operation, const char* plugin_namespace);
nvinfer1::IPluginCreatorV3One& creator(const std::string& operation);

std::filesystem::path engine_path(const std::string& name);
std::string read_engine(const std::string& name);
// The distinct states that mdtrt's plugins saved in an engine's bytes.
std::set<std::string> saved_states(const std::string& engine);

// Keeps messages up to `level`, for tests to look at.
class Logger : public nvinfer1::ILogger {
 public:
  void log(Severity severity, const char* message) noexcept override;
  std::string take();

  Severity level = Severity::kERROR;

 private:
  std::mutex mutex_;
  std::string lines_;
};
