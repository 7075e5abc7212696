#!/usr/bin/env bash
# run.sh PARSER [SECONDS [ARGUMENTS OF CARGO FUZZ]], from the root of the checkout.
set -euo pipefail

parser=$1
seeds=$(echo fuzz/seeds/*/"$parser")
[ -d "$seeds" ] || { echo "no such parser; there are:" $(basename -a fuzz/seeds/*/*) >&2; exit 2; }
program=$(basename "$(dirname "$seeds")")

options=(--features "$program" --codegen-units 16)
limits=(-max_total_time="${2:-120}" -timeout=20 -rss_limit_mb=4096 -close_fd_mask=3)
if [ "$program" = probe ]; then
    # libtorch is not built for a sanitizer.
    options+=(--sanitizer none)
    # probe keeps every file mapped until it exits, so the fuzzer must go on in fresh processes.
    limits+=(-fork=1 -ignore_ooms=0 -ignore_timeouts=0)
    libtorch=$(python -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')/lib
    export LD_LIBRARY_PATH=$libtorch OMP_NUM_THREADS=1
fi

mkdir -p "fuzz/corpus/$parser"
PARSER=$parser cargo +nightly fuzz run "${options[@]}" "${@:3}" "$program" "fuzz/corpus/$parser" "$seeds" -- "${limits[@]}"
