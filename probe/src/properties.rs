//! Seeded property tests of all that `probe` parses: damaged input gives a result or an error, and never a panic.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use image::ImageFormat;
use layerbisect_dump::TapSet;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::Cli;
use crate::faults::{self, FaultFlag, Faults};
use crate::geometry::Size;
use crate::inputs::{Chat, Picture, Request, Sampling, Video};
use crate::models::Model;
use crate::rounding::Rounding;
use crate::run::{Ending, Feed, Forward, Recorder};

/// `LAYERBISECT_EFFORT=N` in the environment tries N times as many cases.
fn check<S: Strategy>(cases: u32, strategy: S, property: impl Fn(S::Value)) {
    let cases = cases * std::env::var("LAYERBISECT_EFFORT").map_or(1, |factor| factor.parse().unwrap());
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&strategy, |value| {
        property(value);
        Ok(())
    });
    outcome.unwrap_or_else(|error| panic!("{error}"));
}

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}

/// An earlier file of that name may still be mapped, so it is unlinked and not overwritten.
fn save(folder: &TempDir, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    _ = fs::remove_file(&path);
    fs::write(&path, bytes).unwrap();
    path
}

fn load(model: &Path) -> Result<Model> {
    Cli::parse_from([Path::new("probe"), model]).model.load(None)
}

fn small_picture() -> Picture {
    Picture::solid([200, 30, 90], Size::new(20, 30))
}

fn run(healthy: &Model, faults: &Faults, chat: Option<Chat>) -> Result<()> {
    let (model, pictures, taps) = (&faults.model(healthy), vec![small_picture()], TapSet::default());
    let request = Request { prompt: "Hi".into(), raw: false, slices: false, pictures, video: None, chat };
    let forward = Forward { model, faults, rounding: Rounding::EXACT, chunk: 0, ending: Some(Ending::LastLogits) };
    forward.run(&Feed::from_request(model, &request, faults, 1)?, None, &mut Recorder::new(None, &taps)).map(drop)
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

fn pointers(value: &Value, own: &str) -> Vec<String> {
    let items =
        value.as_array().into_iter().flatten().take(3).enumerate().map(|(index, item)| (index.to_string(), item));
    let members = value.as_object().into_iter().flatten().map(|(key, member)| (key.clone(), member));
    let inner = items.chain(members).flat_map(|(key, inner)| pointers(inner, &format!("{own}/{key}")));
    inner.chain([own.to_owned()]).collect()
}

fn edited(seed: &Value, (pointer, other): (String, Value)) -> String {
    let mut value = seed.clone();
    *value.pointer_mut(&pointer).unwrap() = other;
    value.to_string()
}

#[test]
fn a_fault_that_parses_runs_and_prints_as_it_reads() {
    let models = ["models/minicpmv4_7", "models/qwen3_vl"].map(|name| load(&fixture(name)).unwrap());
    let options = "(:qk|:lost|){1}(=(0|1|3|-7|0.5|1e-30|1e300|4294967295|relu|clip))?(@(all|[0-9](-[0-9])?(,3)?))?";
    let flags = (select(Vec::from_iter(faults::all().map(|fault| fault.id))), options, any::<Index>());
    check(600, flags, |(id, options, model)| {
        let resolve = |text: &str| text.parse::<FaultFlag>().ok()?.resolve(model.get(&models), 0).ok();
        if let Some(injection) = resolve(&format!("{id}{options}")) {
            assert_eq!(resolve(&injection.to_string()).unwrap().to_string(), injection.to_string());
            _ = run(model.get(&models), &Faults(vec![injection]), None);
        }
    });
}

#[test]
fn any_value_of_any_flag() {
    let flags = select(&["--fault", "--solid", "--size", "--fps", "--max-frames", "--device", "--chunk", "--repeat"]);
    check(1000, (flags, "(cuda|window)?[-0-9xX,.:=@eé ]{0,24}"), |(flag, value)| {
        if let Err(error) = Cli::try_parse_from(["probe", &format!("{flag}={value}")]) {
            assert!(error.to_string().contains(flag), "{error}");
        }
    });
}

#[test]
fn damaged_pictures_and_gifs() {
    let encoded = |format| {
        let mut file = Vec::new();
        small_picture().stored.write_to(&mut Cursor::new(&mut file), format).unwrap();
        file
    };
    let others = [fs::read(fixture("pictures/turned.jpg")).unwrap(), b"P3 2 1 1000 0 1 2 998 999 1000".into()];
    for seed in [ImageFormat::Png, ImageFormat::WebP].map(encoded).into_iter().chain(others) {
        assert!(Picture::decode(&seed).is_ok());
        check(100, damaged_bytes(seed), |file| _ = Picture::decode(&file));
    }
    let (folder, sampling) = (TempDir::new().unwrap(), Sampling { fps: 30.0, max_groups: 2, largest_group: 1 });
    // With another signature the file would go to ffmpeg.
    let open = |rest: &[u8]| Video::open(&save(&folder, "clip.gif", [b"GIF8", rest].concat()), &sampling);
    let seed = encoded(ImageFormat::Gif).split_off(4);
    assert!(open(&seed).is_ok());
    check(200, damaged_bytes(seed), |rest| _ = open(&rest));
}

#[test]
fn damaged_chat_requests() {
    let picture = json!({"type": "image_url", "image_url": {"url": "picture.png"}});
    let seed = json!({"tools": [{"name": "clock"}], "chat_template_kwargs": {"enable_thinking": true}, "messages": [
        {"role": "user", "content": [picture, {"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]},
    ]});
    let (folder, model) = (TempDir::new().unwrap(), load(&fixture("models/qwen3_vl")).unwrap());
    save(&folder, "picture.png", small_picture().file().unwrap());
    let send = |text| run(&model, &Faults::default(), Some(Chat::read(&save(&folder, "chat.json", text))?.0));
    send(seed.to_string()).unwrap();
    check(150, json_edits(&seed), |edit| _ = send(edited(&seed, edit)));
}

#[test]
fn damaged_configs() {
    for family in ["idefics3", "minicpmv4_7", "minicpmv4_0", "qwen3_vl"] {
        let folder = TempDir::new().unwrap();
        for file in fixture("models").join(family).read_dir().unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
        }
        let load_and_run = || run(&load(folder.path())?, &Faults::default(), None);
        for name in ["config.json", "processor_config.json", "preprocessor_config.json"] {
            let Ok(original) = fs::read(folder.path().join(name)) else { continue };
            let seed: Value = serde_json::from_slice(&original).unwrap();
            check(25, json_edits(&seed), |edit| {
                save(&folder, name, edited(&seed, edit));
                _ = load_and_run();
            });
            save(&folder, name, original);
            load_and_run().unwrap();
        }
    }
}
