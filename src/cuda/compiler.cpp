#include "cuda/compiler.h"

#include <array>

#include "base/file.h"
#include "base/sha256.h"
#include "cuda/shared_library.h"

namespace pulse::cuda {
namespace {

struct SourceFile {
  const char* name;
  const char* text;
};

// Written by cmake/kernel_sources.cmake.
constexpr SourceFile kSourceFiles[] = {
#include "kernel_sources.inc"
};

// What PULSE uses of nvrtc.h.
struct Nvrtc {
  using Program = void*;
  using Texts = const char* const*;

  SharedLibrary library;
  Call<int*, int*> version{library, "nvrtcVersion"};
  Call<Program*, const char*, const char*, int, Texts, Texts> create{library, "nvrtcCreateProgram"};
  Call<Program*> destroy{library, "nvrtcDestroyProgram"};
  Call<Program, int, Texts> compile{library, "nvrtcCompileProgram"};
  Call<Program, size_t*> log_size{library, "nvrtcGetProgramLogSize"};
  Call<Program, char*> log{library, "nvrtcGetProgramLog"};
  Call<Program, size_t*> cubin_size{library, "nvrtcGetCUBINSize"};
  Call<Program, char*> cubin{library, "nvrtcGetCUBIN"};
  SharedLibrary::Function<const char*, int> describe{library, "nvrtcGetErrorString"};

  void check(int result, std::string_view details = "") const {
    if (result != 0) fail(Code::kUnsupported, "{} {}", describe.call(result), details);
  }

  std::string fetch(Program program, const Call<Program, size_t*>& size_of,
                    const Call<Program, char*>& fill) const {
    size_t size = 0;
    check(size_of.call(program, &size));
    std::string bytes(size, '\0');
    check(fill.call(program, bytes.data()));
    return bytes;
  }
};

fs::path cache_file(const Nvrtc& nvrtc, int architecture) {
  int major = 0;
  int minor = 0;
  nvrtc.check(nvrtc.version.call(&major, &minor));
  Sha256 sources;
  for (const SourceFile& file : kSourceFiles) sources.update(view_of(file.text));
  return user_cache_folder() / "kernels" /
         fmt::format("{:.16}-nvrtc{}.{}-sm{}", to_hex(sources.finish()), major, minor,
                     architecture);
}

// A cached file is the code, and then its SHA-256.
std::optional<Bytes> read_cached(const fs::path& file) {
  std::optional<Bytes> bytes = read_file(file, 64 * kMiB);
  if (!bytes || bytes->size() < sizeof(Hash)) return std::nullopt;
  const auto hash = load<Hash>(&*(bytes->end() - sizeof(Hash)));
  bytes->resize(bytes->size() - sizeof(Hash));
  return sha256(*bytes) == hash ? bytes : std::nullopt;
}

}  // namespace

Compiled compile_kernels(const std::string& nvrtc_name, int architecture) {
  const Nvrtc nvrtc{SharedLibrary(nvrtc_name)};
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const SourceFile& file : kSourceFiles) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  Nvrtc::Program program = nullptr;
  nvrtc.check(nvrtc.create.call(&program, "#include \"kernels.cu\"", "pulse",
                                static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<Nvrtc::Program, decltype(nvrtc.destroy.call)> destroys(&program,
                                                                               nvrtc.destroy.call);
  // Machine code, since a driver that is older than NVRTC cannot compile its PTX.
  const std::string target = fmt::format("--gpu-architecture=sm_{}", architecture);
  const std::array options{target.c_str(), "--std=c++17", "--ptxas-options=-v"};
  const int result = nvrtc.compile.call(program, options.size(), options.data());
  std::string log = nvrtc.fetch(program, nvrtc.log_size, nvrtc.log);
  std::erase(log, '\0');
  nvrtc.check(result, quote(log));
  return {bytes_of(nvrtc.fetch(program, nvrtc.cubin_size, nvrtc.cubin)), log};
}

Bytes cached_kernels(const std::string& nvrtc, int architecture) {
  std::optional<Bytes> cubin;
  try {
    const fs::path file = cache_file({SharedLibrary(nvrtc)}, architecture);
    cubin = read_cached(file);
    if (cubin) return *cubin;
    cubin = compile_kernels(nvrtc, architecture).cubin;
    ByteWriter out;
    out.raw(*cubin);
    out.raw(sha256(*cubin));
    make_folders(folder_of(file));
    replace_file(file, out.view(), Durability::kSurvivesProcess);
  } catch (const Error& error) {
    // A home that is absent or read-only costs only time.
    if (error.code() == Code::kUnsupported) throw;
  }
  return cubin ? *cubin : compile_kernels(nvrtc, architecture).cubin;
}

}  // namespace pulse::cuda
