#include "cuda/nvrtc/compiler.h"

#include <atomic>
#include <memory>

#include "cuda/nvrtc/library.h"

namespace pyshard::cuda::nvrtc {
namespace {

constexpr int kOldestVersion = 12000;
constexpr int kOldestCapability = 70;  // For __grid_constant__.
constexpr const char* kStandardHeaders[] = {"cmath",     "cstddef",     "cstdint", "cstring",
                                            "stdexcept", "type_traits", "variant"};

using Program = void*;
using Strings = const char* const*;

// As in nvrtc.h, which the build may not have.
struct Api {
  Library library;
  PYSHARD_IMPORT(nvrtcVersion, int(int*, int*));
  PYSHARD_IMPORT(nvrtcGetErrorString, const char*(int));
  PYSHARD_IMPORT(nvrtcGetNumSupportedArchs, int(int*));
  PYSHARD_IMPORT(nvrtcGetSupportedArchs, int(int*));
  PYSHARD_IMPORT(nvrtcCreateProgram,
                 int(Program*, const char*, const char*, int, Strings, Strings));
  PYSHARD_IMPORT(nvrtcDestroyProgram, int(Program*));
  PYSHARD_IMPORT(nvrtcAddNameExpression, int(Program, const char*));
  PYSHARD_IMPORT(nvrtcCompileProgram, int(Program, int, Strings));
  PYSHARD_IMPORT(nvrtcGetProgramLogSize, int(Program, size_t*));
  PYSHARD_IMPORT(nvrtcGetProgramLog, int(Program, char*));
  PYSHARD_IMPORT(nvrtcGetLoweredName, int(Program, const char*, const char**));
  PYSHARD_IMPORT(nvrtcGetCUBINSize, int(Program, size_t*));
  PYSHARD_IMPORT(nvrtcGetCUBIN, int(Program, char*));

  void check(int status) const {
    if (status != 0) throw std::runtime_error(nvrtcGetErrorString(status));
  }

  int version() const {
    int major = 0, minor = 0;
    check(nvrtcVersion(&major, &minor));
    return 1000 * major + 10 * minor;
  }

  std::string name() const {
    return "NVRTC " + std::to_string(version() / 1000) + "." +
           std::to_string(version() % 1000 / 10);
  }
};

std::atomic<const Api*> loaded{nullptr};

// Machine code also runs on the later members of its major architecture.
int choose_architecture(const Api& api, int capability) {
  const std::string card = "sm_" + std::to_string(capability);
  if (capability < kOldestCapability) {
    throw std::runtime_error("the kernels need sm_70 or later, and this card is " + card);
  }
  int count = 0, best = 0;
  api.check(api.nvrtcGetNumSupportedArchs(&count));
  std::vector<int> supported(count);
  api.check(api.nvrtcGetSupportedArchs(supported.data()));
  for (const int each : supported) {
    if (each / 10 == capability / 10 && each <= capability && each > best) best = each;
  }
  if (!best) throw std::runtime_error(api.name() + " cannot compile for " + card);
  return best;
}

Program create_program(const Api& api, const std::string& file) {
  std::vector<const char*> names, texts;
  for (const Source& source : embedded_sources()) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  for (const char* name : kStandardHeaders) {
    names.push_back(name);
    texts.push_back("#include \"cuda/nvrtc/std.h\"\n");
  }
  const std::string text = "#include \"" + file.substr(file.rfind("cuda/")) + "\"\n";
  Program program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, text.c_str(), "pyshard.cu",
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  return program;
}

std::string log_of(const Api& api, Program program) {
  size_t size = 0;
  api.check(api.nvrtcGetProgramLogSize(program, &size));
  std::string log(size, '\0');
  api.check(api.nvrtcGetProgramLog(program, log.data()));
  return log.c_str();  // The size counts the terminator.
}

}  // namespace

int load(const std::string& path) {
  if (!loaded) {
    auto api = std::make_unique<Api>(Api{Library(path)});
    if (api->version() < kOldestVersion) {
      throw std::runtime_error(api->name() + " is older than 12.0");
    }
    if (const Api* none = nullptr; loaded.compare_exchange_strong(none, api.get())) api.release();
  }
  return loaded.load()->version();
}

Cubin compile(const std::string& file, const std::string& kernel, int capability) {
  if (!loaded) throw std::runtime_error("NVRTC has not been loaded");
  const Api& api = *loaded;
  const std::string architecture = "sm_" + std::to_string(choose_architecture(api, capability));
  Program program = create_program(api, file);
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, api.nvrtcDestroyProgram);
  api.check(api.nvrtcAddNameExpression(program, kernel.c_str()));

  const std::string target = "--gpu-architecture=" + architecture;
  // Without the last, NVRTC refuses a header that holds a function for the host, even unused.
  const char* options[] = {target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  if (const int status = api.nvrtcCompileProgram(program, std::size(options), options)) {
    throw std::runtime_error(api.name() + " failed to compile " + kernel + " for " + architecture +
                             ": " + api.nvrtcGetErrorString(status) + "\n" + log_of(api, program));
  }

  const char* symbol = nullptr;
  api.check(api.nvrtcGetLoweredName(program, kernel.c_str(), &symbol));
  size_t size = 0;
  api.check(api.nvrtcGetCUBINSize(program, &size));
  Cubin cubin{std::string(size, '\0'), symbol};
  api.check(api.nvrtcGetCUBIN(program, cubin.image.data()));
  return cubin;
}

}  // namespace pyshard::cuda::nvrtc
