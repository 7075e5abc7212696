//! Fuzzes the parser of dumps that the variable PARSER names: `./dev fuzz PARSER SECONDS`.

#![no_main]

#[path = "../compare/tests/parsers/harness.rs"]
mod harness;

use std::sync::LazyLock;

static BENCH: LazyLock<(String, harness::Bench)> = LazyLock::new(|| {
    (std::env::var("PARSER").expect("PARSER names a folder of fuzz/seeds/compare"), harness::Bench::new())
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (parser, bench) = &*BENCH;
    bench.feed(parser, bytes);
});
