#include "tensorrt.h"

#include <mdtrt.h>

#include <cstring>
#include <fstream>
#include <sstream>
#include <utility>

void* find_old_creator(void* registry, const char* name, const char* plugin_namespace);
void* find_new_creator(void* registry, const char* name, const char* plugin_namespace);

static std::string setting(const char* variable) {
  const char* value = getenv(variable);
  require(value != nullptr, std::string("set ") + variable + ", or use `make test-cpp`");
  return value;
}

void require(bool ok, const std::string& what) {
  if (!ok) throw std::runtime_error(what + " [" + mdtrt_last_error() + "]");
}

bool contains(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

void* open_library(const char* variable) {
  void* library = dlopen(setting(variable).c_str(), RTLD_LAZY);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

void* tensorrt() {
  static void* const library = [] {
    void* opened = open_library("MDTRT_TEST_TENSORRT");
    require(mdtrt_register() == MDTRT_OK, "mdtrt_register");
    return opened;
  }();
  return library;
}

int tensorrt_version() { return symbol<int()>(tensorrt(), "getInferLibVersion")(); }

bool has_old_layout() { return tensorrt_version() < 10500 || tensorrt_version() / 10000 == 10; }

void* find_creator(const std::string& operation, const char* plugin_namespace) {
  void* registry = symbol<void*()>(tensorrt(), "getPluginRegistry")();
  const auto find = has_old_layout() ? find_old_creator : find_new_creator;
  void* found = find(registry, operation.c_str(), plugin_namespace);
  require(found != nullptr, "the registry lacks " + operation);
  return found;
}

nvinfer1::IPluginCreatorV3One& creator(const std::string& operation) {
  return *static_cast<nvinfer1::IPluginCreatorV3One*>(
      static_cast<nvinfer1::IPluginCreatorInterface*>(find_creator(operation, "mdtrt")));
}

std::filesystem::path engine_path(const std::string& name) {
  return std::filesystem::path(setting("MDTRT_TEST_ENGINES")) / (name + ".plan");
}

std::string read_engine(const std::string& name) {
  std::ifstream file(engine_path(name), std::ios::binary);
  require(file.good(), "no engine " + engine_path(name).string() + "; run Build.* first");
  return (std::stringstream() << file.rdbuf()).str();
}

std::set<std::string> saved_states(const std::string& engine) {
  const std::string magic = "\x89MDTRT\r\n";
  std::set<std::string> states;
  for (size_t at = engine.find(magic); at != std::string::npos; at = engine.find(magic, at + 1)) {
    // The magic and the version precede the content's length, and a checksum follows the content.
    uint32_t length = 0;
    std::memcpy(&length, &engine[at + 12], sizeof length);
    states.insert(engine.substr(at, 16 + length + 4));
  }
  require(!states.empty(), "the engine holds no saved state");
  return states;
}

void Logger::log(Severity severity, const char* message) noexcept {
  const std::lock_guard lock(mutex_);
  if (severity <= level) lines_.append(message).append("\n");
}

std::string Logger::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(lines_, "");
}
