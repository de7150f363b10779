// libFuzzer's entry points. Without arguments the program lists the targets. Otherwise it takes
//   --target=NAME CORPUS_FOLDER [LIBFUZZER_FLAG...]   to write the seeds there and fuzz, or
//   --target=NAME FILE                                to repeat one input.
#include <filesystem>
#include <fstream>

#include "tests/fuzz/targets.h"

namespace {
bool (*chosen_check)(absl::string_view);
}

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (const hvd::fuzz::Target& target : hvd::fuzz::AllTargets()) {
    if (*argc == 1) std::puts(target.name.c_str());
    if (*argc < 3 || (*argv)[1] != "--target=" + target.name) continue;
    chosen_check = target.check;
    const std::filesystem::path corpus = (*argv)[2];
    for (size_t i = 0; i < target.seeds.size() && is_directory(corpus); ++i) {
      std::ofstream(corpus / ("seed" + std::to_string(i))) << target.seeds[i];
    }
  }
  if (!chosen_check) std::exit(*argc == 1 ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chosen_check({data, size});
  return 0;
}
