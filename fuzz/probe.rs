//! Fuzzes the parser of `probe` that the variable PARSER names: `./dev fuzz PARSER SECONDS`.

#![no_main]

use layerbisect_probe::bad_input::Bench;

thread_local! {
    static BENCH: (String, Bench) =
        (std::env::var("PARSER").expect("PARSER names a folder of fuzz/seeds/probe"), Bench::default());
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| BENCH.with(|(parser, bench)| _ = bench.feed(parser, bytes)));
