//! `reference` as a child that loads the model once. `reference/layerbisect/reference/scorer.py` is the other side.

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Context, Result, bail};
use layerbisect_server::{Model, Prompt, Reference, Run};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::checkpoint::{BUILT_IN, Checkpoint};
use crate::cli::CheckCli;
use crate::progress;
use crate::python::Process;

pub struct Scorer {
    process: RefCell<Process>,
    model: Model,
}

impl Scorer {
    /// With `is_quiet`, its runs show no progress of their own.
    pub fn start(cli: &CheckCli, checkpoint: &Checkpoint, is_quiet: bool) -> Result<Self> {
        let bar = progress::ticking_bar("check");
        bar.set_message("starting transformers");
        let mut process = Process::start("--scorer", "the reference is made by transformers")?;
        let mut flags = Vec::from_iter(Some(checkpoint.name.clone()).filter(|name| name != BUILT_IN));
        flags.extend(checkpoint.hub_revision().map(|revision| format!("--revision={revision}")));
        flags.extend(cli.model.weights.iter().map(|path| format!("--weights={}", path.display())));
        flags.extend(cli.model.downsample.iter().map(|mode| format!("--downsample={mode}")));
        flags.extend(cli.model.weight_budget.map(|megabytes| format!("--weight-budget={}", megabytes.max(1))));
        flags.extend(cli.search.trust_remote_code.then(|| "--trust-remote-code".into()));
        flags.push(format!("--device={}", crate::device::name(cli.model.device)));
        flags.extend(cli.input.no_slices.then(|| "--no-slices".into()));
        let model = exchange(&mut process, &json!({"flags": flags, "is_quiet": is_quiet}))?;
        Ok(Self { process: RefCell::new(process), model })
    }

    /// Runs `reference` with these further flags.
    pub fn run(&self, flags: &[String]) -> Result<()> {
        self.ask(&json!({"ask": "run", "flags": flags}))
    }

    /// The ids of a text with no template.
    pub fn tokenise(&self, text: &str) -> Result<Vec<i64>> {
        self.ask(&json!({"ask": "tokenise", "text": text}))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Value) -> Result<T> {
        exchange(&mut self.process.borrow_mut(), request)
    }
}

fn exchange<T: DeserializeOwned>(process: &mut Process, request: &Value) -> Result<T> {
    process.send(request)?;
    let mut answer: Value = process.receive()?;
    if let Some(reason) = answer["error"].as_str() {
        bail!("{reason}");
    }
    serde_json::from_value(answer["done"].take()).context("`reference` is of another release than `layerbisect`")
}

impl Reference for Scorer {
    fn model(&self) -> &Model {
        &self.model
    }

    fn prose(&self, pieces: &[(u64, usize)], as_chat: bool) -> Result<Prompt> {
        self.ask(&json!({"ask": "prose", "pieces": pieces, "as_chat": as_chat}))
    }

    fn ids(&self, chat: &Value, counted: Option<usize>) -> Result<Option<Vec<i64>>> {
        self.ask(&json!({"ask": "ids", "chat": chat, "counted": counted}))
    }

    fn dump(&self, run: &Run, folder: &Path) -> Result<()> {
        self.ask(&json!({"ask": "score", "run": run, "folder": folder.display().to_string()}))
    }
}
