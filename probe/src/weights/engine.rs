//! `--weights`: an engine's own dequantised weights in place of the checkpoint's.
//!
//! `reference` reads and checks the files, and has ended before any forward runs. Its `weights/handover.py` writes what
//! it makes into a file that has no name, and we map that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use safetensors::SafeTensors;
use serde::Deserialize;

use super::files::{self, Stored};
use super::weight::Origin;
use crate::checkpoint::{Checkpoint, map_file};
use crate::progress;
use crate::python::{self, INSTALL, PROGRAM};
use crate::rounding::Kernel;

/// Whose weights a model runs with.
#[derive(Clone)]
pub struct EngineWeights {
    /// The files, as a manifest lists them.
    pub files: String,
    /// What is wrong in them, a line each.
    pub findings: Vec<String>,
    notes: Vec<String>,
    /// Whether the engine computes in 16 bits around its quantised matrices.
    pub is_half: bool,
}

impl EngineWeights {
    pub fn report(&self) {
        self.findings.iter().for_each(|line| progress::say(format!("warning: --weights: {line}")));
        self.notes.iter().for_each(|line| progress::note(format!("--weights: {line}")));
    }
}

/// What comes with the tensors.
#[derive(Deserialize)]
struct Account {
    /// The weights that are not to be quantised again.
    kernels: BTreeMap<String, Option<Kernel>>,
    findings: Vec<String>,
    notes: Vec<String>,
}

/// `budget` is in bytes. A model that is past it keeps its matrices in f16.
pub(super) fn adopt(
    tensors: &mut BTreeMap<String, Stored>,
    checkpoint: &Checkpoint,
    paths: &[PathBuf],
    budget: usize,
) -> Result<EngineWeights> {
    let bytes = hand_over(checkpoint, paths, budget)?;
    let other_release = || format!("`{PROGRAM}` is of another release than probe; {INSTALL}");
    let Account { kernels, findings, notes } = account(bytes).with_context(other_release)?;
    // This adds a head where the engine has quantised a tied one apart from the embedding table.
    tensors.extend(files::parse(bytes).with_context(other_release)?);
    for (name, stored) in tensors {
        if let Some(&kernel) = kernels.get(name) {
            stored.origin = Origin::Engine(kernel);
        }
    }
    let is_half = kernels.values().flatten().any(|kernel| kernel.is_half);
    Ok(EngineWeights { files: joined(paths)?, findings, notes, is_half })
}

fn hand_over(checkpoint: &Checkpoint, paths: &[PathBuf], budget: usize) -> Result<&'static [u8]> {
    let file = tempfile::tempfile().context("cannot make a temporary file; check TMPDIR")?;
    let spinner = progress::bar("weights", 0).with_message(format!("`{PROGRAM}` is checking them"));
    spinner.enable_steady_tick(std::time::Duration::from_millis(250));
    let mut command = Command::new(python::program());
    command.arg("--hand-over-weights").arg((budget >> 20).max(1).to_string());
    command.arg(checkpoint.folder().unwrap_or(Path::new(""))).args(paths);
    let done = command.stdin(Stdio::null()).stdout(file.try_clone()?).output();
    let done = done.map_err(|error| python::not_started(&error, "--weights are read in Python"))?;
    let said = String::from_utf8_lossy(&done.stderr);
    if let Some(error) = said.lines().rev().find_map(|line| line.strip_prefix("error: ")) {
        bail!("{error}");
    }
    ensure!(
        done.status.success(),
        "--weights: the `{PROGRAM}` process that reads them ended early ({}). If memory ran out, lower --weight-budget; \
         otherwise run `{PROGRAM} MODEL --weights` to see why",
        done.status
    );
    map_file(&file).context("cannot read a temporary file; check TMPDIR")
}

fn account(bytes: &[u8]) -> Option<Account> {
    let (_, header) = SafeTensors::read_metadata(bytes).ok()?;
    serde_json::from_str(header.metadata().as_ref()?.get("account")?).ok()
}

fn joined(paths: &[PathBuf]) -> Result<String> {
    let absolute = paths.iter().map(|path| Path::canonicalize(path)).collect::<Result<Vec<_>, _>>()?;
    let list = std::env::join_paths(absolute).context("--weights: a path has a colon in it; rename the file")?;
    Ok(list.to_string_lossy().into_owned())
}
