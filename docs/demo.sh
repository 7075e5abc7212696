#!/usr/bin/env bash
# demo.sh [first|rest]: two bug hunts on tiny models, offline. The first part needs only compare. Run them with ./dev demo.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PATH="$root/target/release:$PATH"
export HF_HUB_DISABLE_PROGRESS_BARS=1 LAYERBISECT_CACHE="$root/scratch/demo/cache"
# On a busy machine, threads that spin while they wait make a tiny model tens of times slower.
export OMP_WAIT_POLICY=PASSIVE
mkdir -p "$root/scratch/demo"
cd "$root/scratch/demo"

[ -t 1 ] && [ -z "${NO_COLOR:-}" ] && bold=$'\e[1m' plain=$'\e[0m' || bold='' plain=''
say() { printf '\n%s# %s%s\n' "$bold" "$1" "$plain"; }
show() { printf '$ %s\n' "$*"; }
run() { show "$@"; "$@"; }

# opening CODE LINES COMMAND...: the first lines of a report. The demo stops if the exit code is another.
opening() {
    local expected=$1 lines=$2 code=0 report
    shift 2
    show "$@"
    report=$(CLICOLOR_FORCE=${bold:+1} "$@") || code=$?
    sed -n "$lines" <<<"$report"
    [ "$code" = "$expected" ] || { echo "demo: expected exit code $expected, got $code" >&2; exit 1; }
}

first() {
    say "A tiny Qwen3 mixture of experts, which layerbisect has no code for. Its port has a bug that is in no catalogue."
    rm -rf moe
    PYTHONPATH=$root run python -m fixtures.shrink qwen3_moe moe/
    run reference moe/ --dump moe-ref/
    run python ../../docs/demo_port.py moe/ moe-ref/ moe-port/

    say "compare finds the layer, and says that the error is more than rounding."
    opening 1 '1,/^layers/p' compare moe-ref/ moe-port/
}

rest() {
    say "check does the whole hunt: it makes the reference, compares, and names the bug from the model's own code."
    opening 1 '1,/^Fix/p' layerbisect check moe/ moe-port/

    say "Now step by step, on a vision-language model. A healthy engine matches transformers, even in chunks."
    run reference --dump ref/
    run probe --dump ours/ --chunk 64
    opening 0 1p compare ref/ ours/

    say "This port forgot the q/k norm. Nothing crashes."
    run probe --fault qk-norm-missing --dtype bf16 --dump port/

    say "Is it the chunked prefill? No: in chunks the port gives the same."
    run probe --fault qk-norm-missing --dtype bf16 --chunk 64 --dump port-chunked/
    opening 0 1p compare port/ port-chunked/

    say "Inputs and positions are right, and argmax agreement is low and flat. compare names the layer."
    opening 1 p compare ref/ port/

    say "explain names the cause, and proves it by making the same mistake."
    opening 1 '1,/^Fix/p' probe --explain ref/ port/

    say "The dumps are in scratch/demo. README.md goes on with a real model."
}

[ "${1:-}" = rest ] || first
[ "${1:-}" = first ] || rest
