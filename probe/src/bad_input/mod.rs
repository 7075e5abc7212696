//! Feeds bytes to one of `probe`'s parsers, and runs a model on whatever it reads. The seeded tests and the fuzzer
//! share it.

#[cfg(test)]
mod properties;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use layerbisect_dump::TapSet;
use serde_json::Value;
use tempfile::TempDir;

use crate::cli::Cli;
use crate::faults::{FaultFlag, Faults};
use crate::geometry::Size;
use crate::inputs::{Chat, Picture, Request, Sampling, Video};
use crate::models::Model;
use crate::rounding::Rounding;
use crate::run::{Ending, Feed, Forward, Recorder};

/// The fixture whose files are replaced, where the bytes name none.
const FAMILY: &str = "qwen3_vl";

/// Two healthy models, and a folder for the files that are fed.
pub struct Bench {
    models: [Model; 2],
    folder: TempDir,
}

impl Default for Bench {
    fn default() -> Self {
        let models = [FAMILY, "minicpmv4_7"].map(|family| load(&[&fixture("models").join(family)]).unwrap());
        let bench = Self { models, folder: TempDir::new().unwrap() };
        bench.save("picture.png", &small_picture().file().unwrap());
        bench
    }
}

impl Bench {
    /// An error is fine; a panic or a hang is not.
    pub fn feed(&self, parser: &str, bytes: &[u8]) -> Result<()> {
        let text = || str::from_utf8(bytes);
        match parser {
            "flags" => Ok(Cli::try_parse_from(["probe"].into_iter().chain(text()?.split_whitespace())).map(drop)?),
            "fault" => self.models.iter().map(|model| inject(model, text()?.trim())).fold(Ok(()), Result::and),
            "picture" => Picture::decode(bytes).map(drop),
            "gif" => self.gif(bytes),
            "messages" => run(&self.models[0], &Faults::default(), Some(Chat::read(&self.save("chat.json", bytes))?.0)),
            "config" => edit_config(text()?),
            "template" => run_with_file(FAMILY, "chat_template.jinja", bytes),
            _ => panic!("no parser is called {parser}"),
        }
    }

    fn gif(&self, bytes: &[u8]) -> Result<()> {
        // With another signature the file would go to ffmpeg.
        let file = self.save("clip.gif", &[b"GIF8", bytes.get(4..).unwrap_or_default()].concat());
        Video::open(&file, &Sampling { fps: 30.0, max_groups: 2, largest_group: 1 }).map(drop)
    }

    /// An earlier file of that name may still be mapped, so it is unlinked and not overwritten.
    fn save(&self, name: &str, bytes: &[u8]) -> PathBuf {
        let path = self.folder.path().join(name);
        _ = fs::remove_file(&path);
        fs::write(&path, bytes).unwrap();
        path
    }
}

/// A fault that parses must print as it reads.
fn inject(model: &Model, flag: &str) -> Result<()> {
    let resolve = |text: &str| text.parse::<FaultFlag>().ok()?.resolve(model, 0).ok();
    let injection = resolve(flag).context("refused")?;
    assert_eq!(resolve(&injection.to_string()).unwrap().to_string(), injection.to_string());
    run(model, &Faults(vec![injection]), None)
}

/// The first line names a fixture's file, such as `qwen3_vl/config.json`, and each other one is a JSON pointer and the
/// value to put there. That keeps the fuzzer's effort off JSON's syntax.
fn edit_config(script: &str) -> Result<()> {
    let mut lines = script.lines();
    let (family, name) = lines.next().and_then(|file| file.split_once('/')).context("no file is named")?;
    anyhow::ensure!(!family.is_empty() && !family.contains('.') && !name.contains('/'), "not a fixture's file");
    let mut config: Value = serde_json::from_slice(&fs::read(fixture("models").join(family).join(name))?)?;
    for (pointer, value) in lines.filter_map(|line| line.split_once(' ')) {
        // A damaged pointer leads to some other value.
        let (all, sum) = (pointers(&config, ""), pointer.bytes().map(usize::from).sum::<usize>());
        let pointer = all.iter().find(|known| *known == pointer).unwrap_or(&all[sum % all.len()]);
        *config.pointer_mut(pointer).context("no such value")? = serde_json::from_str(value)?;
    }
    run_with_file(family, name, config.to_string().as_bytes())
}

/// The JSON pointers of a value and of all in it, but only the first items of a list.
fn pointers(value: &Value, own: &str) -> Vec<String> {
    let items =
        value.as_array().into_iter().flatten().take(3).enumerate().map(|(index, item)| (index.to_string(), item));
    let members = value.as_object().into_iter().flatten().map(|(key, member)| (key.clone(), member));
    let inner = items.chain(members).flat_map(|(key, inner)| pointers(inner, &format!("{own}/{key}")));
    inner.chain([own.to_owned()]).collect()
}

/// Runs a fixture that has these bytes in place of one of its files.
fn run_with_file(family: &str, name: &str, bytes: &[u8]) -> Result<()> {
    let folder = TempDir::new()?;
    for file in fixture("models").join(family).read_dir()?.flatten().filter(|file| file.file_name() != name) {
        std::os::unix::fs::symlink(file.path(), folder.path().join(file.file_name()))?;
    }
    fs::write(folder.path().join(name), bytes)?;
    run(&load(&[folder.path()])?, &Faults::default(), None)
}

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}

fn load(arguments: &[&Path]) -> Result<Model> {
    Cli::parse_from([&["probe".as_ref()], arguments].concat()).model.load(None)
}

fn small_picture() -> Picture {
    Picture::solid([200, 30, 90], Size::new(20, 30))
}

fn run(healthy: &Model, faults: &Faults, chat: Option<Chat>) -> Result<()> {
    let (model, pictures, taps) = (&faults.model(healthy), vec![small_picture()], TapSet::default());
    let request = Request { prompt: "Hi".into(), raw: false, slices: false, pictures, video: None, chat };
    let forward =
        Forward { model, hooks: faults, rounding: Rounding::EXACT, chunk: 0, ending: Some(Ending::LastLogits) };
    forward.run(&Feed::from_request(model, &request, faults, 1)?, None, &mut Recorder::new(None, &taps)).map(drop)
}
