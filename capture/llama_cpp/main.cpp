// llama-capture: runs a model in llama.cpp and writes a layerbisect dump.

#include <mtmd-helper.h>

#include <cstdio>

#include "engine.h"

namespace {

void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

void capture(const Options &options) {
    if (!options.verbose) {
        llama_log_set(log_errors, nullptr);
        mtmd_helper_log_set(log_errors, nullptr);
    }
    ggml_backend_load_all();
    llama_backend_init();
    Engine engine(options);
    engine.run();
    std::printf("dumped %zu rows to %s\n", engine.rows(), options.dump.c_str());
}

}  // namespace

int main(int count, char **words) {
    try {
        const Options options = parse_options({words + 1, words + count});
        if (options.help) std::fputs(USAGE, stdout);
        else capture(options);
        return 0;
    } catch (const std::exception &error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 2;
    }
}
