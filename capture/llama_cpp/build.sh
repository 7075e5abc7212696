#!/usr/bin/env bash
# Builds target/release/llama-capture against the llama.cpp installed under PREFIX, or wherever one is found.
# A second argument is another path for the program.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)

is_installed() { [ -f "$1/include/llama.h" ] && [ -f "$1/include/mtmd.h" ]; }

wanted=${1:-${LLAMA_CPP_PREFIX:-}}
if [ -n "$wanted" ]; then
    places=("$wanted")
else
    places=("$(pkg-config --variable=prefix llama 2>/dev/null || true)" "${CONDA_PREFIX:-}")
    places+=(/opt/homebrew /usr/local /usr "$root/scratch/llama.cpp")
fi
prefix=
for place in "${places[@]}"; do
    if [ -n "$place" ] && is_installed "$place"; then prefix=$(cd "$place" && pwd) && break; fi
done
if [ -z "$prefix" ]; then
    cat >&2 <<END
error: found no llama.cpp${wanted:+ in $wanted}: it must have include/llama.h, include/mtmd.h and the shared libraries.
Install your own build:  cmake --install BUILD_FOLDER --prefix PREFIX
or conda-forge's:        micromamba create -p PREFIX -c conda-forge llama.cpp
Then run:                ./dev llama-capture PREFIX
END
    exit 2
fi

libraries=$prefix/lib
[ -e "$prefix/lib64/libllama.so" ] && libraries=$prefix/lib64
program=${2:-$root/target/release/llama-capture}
mkdir -p "$(dirname "$program")"
# One translation unit, so that the standard headers are read once. Newer llama.cpp deprecates llama_decode, and build
# 9222 has nothing else.
printf '#include "%s"\n' "$root"/capture/llama_cpp/*.cpp |
    ${CXX:-c++} -x c++ - -std=c++17 -O1 -Wall -Wextra -Wconversion -Wno-deprecated-declarations ${CXXFLAGS:-} \
        -isystem "$prefix/include" -L "$libraries" -Wl,-rpath,"$libraries" -lmtmd -lllama -lggml -lggml-base \
        -o "$program.$$"
mv "$program.$$" "$program"  # an earlier one may be running
echo "built ${program#"$root"/} against $prefix"
