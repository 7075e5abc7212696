//! The fuzzer's seeds, damaged at random: each must give a result or an error, and never a panic.

use std::fs;

use clap::Parser;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

use super::{Bench, fixture, pointers};
use crate::cli::Cli;
use crate::faults;

fn check<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        property(value);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

/// Each is read without an error while it is whole.
fn seeds(bench: &Bench, parser: &str) -> Vec<Vec<u8>> {
    let files = fixture("../fuzz/seeds/probe").join(parser).read_dir().unwrap();
    let read = |file: fs::DirEntry| {
        let seed = fs::read(file.path()).unwrap();
        bench.feed(parser, &seed).unwrap_or_else(|error| panic!("{}: {error:#}", file.path().display()));
        seed
    };
    files.map(Result::unwrap).map(read).collect()
}

/// Some bytes overwritten, mostly in the headers, and perhaps the end cut off.
fn damaged_bytes(seed: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let place = prop_oneof![0..seed.len().min(64), 0..seed.len()];
    let edits = prop::collection::vec((place, prop_oneof![any::<u8>(), Just(0), Just(255)]), 1..4);
    (edits, prop::option::weighted(0.2, 0..seed.len())).prop_map(move |(edits, end)| {
        let mut bytes = seed.clone();
        edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        bytes.truncate(end.unwrap_or(usize::MAX));
        bytes
    })
}

/// A JSON pointer to one of the values, and another value to put there.
fn json_edits(seed: &Value) -> impl Strategy<Value = (String, Value)> + use<> {
    let others = json!([null, true, 0, 1, 3, -1, 0.5, 1e300, 1048576, i64::MAX, "", "x", [], [0], [0, 0, 0], {}]);
    (select(pointers(seed, "")), select(others.as_array().unwrap().clone()))
}

#[test]
fn damaged_files_and_flags() {
    let bench = Bench::default();
    for (parser, cases) in [("picture", 100), ("gif", 200), ("template", 40), ("flags", 100)] {
        for seed in seeds(&bench, parser) {
            check(cases, damaged_bytes(seed), |bytes| _ = bench.feed(parser, &bytes));
        }
    }
}

#[test]
fn any_fault_with_any_options() {
    let bench = Bench::default();
    seeds(&bench, "fault");
    let options = "(:qk|:lost|){1}(=(0|1|3|-7|0.5|1e-30|1e300|4294967295|relu|clip))?(@(all|[0-9](-[0-9])?(,3)?))?";
    let flags = (select(Vec::from_iter(faults::all().map(|fault| fault.id))), options);
    check(400, flags, |(id, options)| _ = bench.feed("fault", format!("{id}{options}").as_bytes()));
}

#[test]
fn a_refused_value_names_its_flag() {
    let flags = select(&["--fault", "--solid", "--size", "--fps", "--max-frames", "--device", "--chunk", "--repeat"]);
    check(1000, (flags, "(cuda|window)?[-0-9xX,.:=@eé ]{0,24}"), |(flag, value)| {
        if let Err(error) = Cli::try_parse_from(["probe", &format!("{flag}={value}")]) {
            assert!(error.to_string().contains(flag), "{error}");
        }
    });
}

#[test]
fn damaged_chat_requests() {
    let bench = Bench::default();
    for seed in seeds(&bench, "messages") {
        let seed: Value = serde_json::from_slice(&seed).unwrap();
        check(100, json_edits(&seed), |(pointer, other)| {
            let mut request = seed.clone();
            *request.pointer_mut(&pointer).unwrap() = other;
            _ = bench.feed("messages", request.to_string().as_bytes());
        });
    }
}

#[test]
fn damaged_configs() {
    let bench = Bench::default();
    for script in seeds(&bench, "config") {
        let file = str::from_utf8(&script).unwrap().lines().next().unwrap();
        let config: Value = serde_json::from_slice(&fs::read(fixture("models").join(file)).unwrap()).unwrap();
        check(20, json_edits(&config), |(pointer, other)| {
            _ = bench.feed("config", format!("{file}\n{pointer} {other}").as_bytes());
        });
    }
}
