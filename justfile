# Run these through ./dev, which sets up the Python packages first.

set positional-arguments
set shell := ["bash", "-euo", "pipefail", "-c"]

# `reference` sets this for itself, but tests and benchmarks have imported torch before they call it.
export THP_MEM_ALLOC_ENABLE := "1"

# ONNX Runtime reports nothing to its makers.
export ORT_DISABLE_TELEMETRY := "1"

parallel := "--numprocesses auto --maxprocesses 4 --dist loadfile"

[private]
default:
    @just --list --unsorted

# Hunt two bugs on tiny models, offline
demo:
    @[ -x target/release/compare ] || { echo "dev: building compare first, since it needs no libtorch" >&2; cargo build --release --locked --package layerbisect-compare; }
    @docs/demo.sh first
    @just build
    @docs/demo.sh rest

# Build target/release/probe and target/release/compare
build:
    @[ -x target/release/probe ] || echo "dev: building probe, which takes about 8 minutes on two cores. The bar rests at torch-sys while its C++ is compiled." >&2
    cargo build --release --locked --workspace

# Run the tests that need no download; arguments go to pytest
test *args: build
    cargo test --release --locked --workspace
    OMP_NUM_THREADS=1 pytest -m "not (real or engine or sweep)" {{parallel}} "$@"

# Run the tests on real weights and engines, which need micromamba, chromium and ffmpeg; arguments go to pytest
test-real *args: build
    OMP_NUM_THREADS=1 pytest -m "real and not sweep" {{parallel}} "$@"

# Test each real engine and server, healthy and with a bug; VLLM_PYTHON, SGLANG_PYTHON and NEWER_LLAMA_CPP_PREFIX add those three
test-engines *args: build
    pytest -m engine "$@"

# Install the last commit as a wheel, with pip from git and with cargo, and run each with the checkout gone
test-install *args: build
    pytest tests/install/check_install.py "$@"

# Build a wheel of probe, compare and reference into dist/
wheel:
    uv build --wheel

# Hold every fixture at --chunk 64 to its golden; --remake makes the goldens anew, and other flags go to probe
gate *args: build
    python -m fixtures.gate "$@"

# Build target/release/llama-capture against the llama.cpp installed under PREFIX, or wherever one is found
llama-capture *prefix:
    @capture/llama_cpp/build.sh "$@"

# Remake fixtures/; or, given FAMILY FOLDER [--seed N] [--size tiny|random|published], write one random checkpoint
fixtures *args:
    python -m fixtures.make "$@"

# Check probe against reference on random weights of the published size: minicpmv4_7 (3 GB) or minicpmv2_6 (16 GB)
full-size *args: build
    python -m bench.full_size "$@"

# Measure speed; or run one of accuracy, bugs, coverage, experts, healthy, sweeps, compare_speed, probe_speed and explain_speed, with the further arguments
bench *args: build
    for name in ${1:-compare_speed probe_speed explain_speed}; do python -m "bench.$name" "${@:2}"; done

# Regenerate docs/faults.md from the registry
docs: build
    target/release/probe --list-faults=markdown > docs/faults.md

# Fuzz one parser, named by its folder under fuzz/seeds; needs nightly Rust and `cargo install cargo-fuzz`
fuzz parser seconds="120" *args:
    @fuzz/run.sh "$@"

# Check formatting, lints and types
lint:
    cargo fmt --all --check
    cargo clippy --release --locked --workspace --all-targets -- --deny warnings
    ruff format --check .
    ruff check .
    mypy

# Pin the Python packages of pyproject.toml in requirements.txt
lock:
    uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate --group dev --extra mlx pyproject.toml -o requirements.txt
