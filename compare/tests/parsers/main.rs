//! The fuzzer's seeds, damaged at random: each must give a verdict or an error.

mod harness;

use std::fs;
use std::path::Path;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

#[derive(Debug, Clone)]
enum Damage {
    Overwrite(u8),
    Insert(&'static [u8]),
    Remove,
    CutOff,
}

fn damage() -> impl Strategy<Value = Damage> {
    let telling: &[&[u8]] =
        &[b"0", b"9", b"-", b"99999999999999999999", b"4294967296", b"e308", b",1", b"\xff\xff\xff\xff"];
    prop_oneof![
        4 => any::<u8>().prop_map(Damage::Overwrite),
        3 => prop::sample::select(telling.to_vec()).prop_map(Damage::Insert),
        2 => Just(Damage::Remove),
        1 => Just(Damage::CutOff),
    ]
}

fn damaged(seed: &[u8], damages: Vec<(Index, Damage)>) -> Vec<u8> {
    let mut bytes = seed.to_vec();
    for (at, damage) in damages {
        let at = at.index(bytes.len() + 1);
        let end = bytes.len().min(at + 1);
        match damage {
            Damage::Overwrite(byte) => drop(bytes.splice(at..end, [byte])),
            Damage::Insert(more) => drop(bytes.splice(at..at, more.iter().copied())),
            Damage::Remove => drop(bytes.drain(at..end)),
            Damage::CutOff => bytes.truncate(at),
        }
    }
    bytes
}

#[test]
fn damaged_files_never_panic() {
    let bench = harness::Bench::new();
    let seeds = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds/compare");
    for folder in seeds.read_dir().unwrap().map(Result::unwrap) {
        let parser = &*folder.file_name().into_string().unwrap();
        if parser == "baseline" {
            continue; // each run would print a report, so damaged baselines are tested beside their parser
        }
        for file in folder.path().read_dir().unwrap() {
            let path = file.unwrap().path();
            let seed = fs::read(&path).unwrap();
            assert!(bench.feed(parser, &seed), "{} is not read even undamaged", path.display());
            let config =
                Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
            let damages = prop::collection::vec((any::<Index>(), damage()), 1..4);
            let outcome = TestRunner::new(config).run(&damages, |damages| {
                bench.feed(parser, &damaged(&seed, damages));
                Ok(())
            });
            outcome.unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        }
    }
}
