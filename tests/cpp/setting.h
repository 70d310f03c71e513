// Environment variables that hold for one test.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>

class Setting {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    if (const char* earlier = getenv(name)) earlier_ = earlier;
    setenv(name, value.c_str(), 1);
  }
  Setting(const Setting&) = delete;
  ~Setting() { earlier_ ? setenv(name_, earlier_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> earlier_;
};

// Collects the failures that the library tells its launcher of.
class FaultFile {
 public:
  ~FaultFile() { std::filesystem::remove(path_); }
  std::string read() const { return (std::stringstream() << std::ifstream(path_).rdbuf()).str(); }

 private:
  const std::filesystem::path path_ =
      std::filesystem::temp_directory_path() / ("mdtrt-faults-" + std::to_string(getpid()));
  const Setting setting_{"MDTRT_FAULT_FILE", path_};
};
