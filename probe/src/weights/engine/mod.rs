//! `--weights`: an engine's own dequantised weights in place of the checkpoint's, each checked against it.
//!
//! A wrong tensor is reported and never run as it is: a replay that shared the engine's mistake would hide it.

mod check;
mod conversion;
mod findings;
mod names;
mod pack;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use layerbisect_dump::words::some_of;
use tch::{Kind, Tensor};

use super::files::Stored;
use crate::checkpoint::Config;
use crate::progress;
use check::{Checked, Target, check};
use conversion::Conversion;
use findings::Findings;
use pack::{Entry, Pack};

const TABLE: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

/// Whose weights a model runs with.
#[derive(Clone)]
pub struct EngineWeights {
    /// The files, as a manifest lists them.
    pub files: String,
    /// What is wrong in them, a line each.
    pub findings: Vec<String>,
}

/// Gives each of `tensors` the engine's values where those are sound or can be made so.
pub(super) fn adopt(
    tensors: &mut BTreeMap<String, Stored>,
    names: Vec<String>,
    paths: &[PathBuf],
    config: &Config,
    budget: usize,
) -> Result<EngineWeights> {
    let mut pack = Pack::open(paths, config)?;
    let conversion = Conversion::new(&pack.architecture, config)?;
    let mut names: Vec<String> = names.into_iter().filter(|name| pack.covers(name)).collect();
    names.extend(untie_head(tensors, &mut pack));
    let values: i64 = names.iter().map(|name| tensors[name].shape.iter().product::<i64>()).sum();
    let is_large = values as usize * size_of::<f32>() > budget;

    let (mut findings, mut adopted) = (Findings::default(), 0);
    for name in progress::bar("weights", names.len()).wrap_iter(names.iter()) {
        let stored = tensors.get_mut(name).expect("a name from this map");
        let Some(original) = stored.view() else { continue };
        let (label, Checked { values, problem }) = examine(&mut pack, &conversion, name, &original)?;
        if let Some(problem) = problem {
            let remedy = if values.is_some() { "the run undoes that" } else { "the run uses the checkpoint's" };
            findings.add(&label, format!("{problem}; {remedy}"));
        }
        adopted += usize::from(values.is_some());
        stored.engines = values.map(|values| compact(values, original, is_large));
    }
    report(&findings, names.len(), &pack.unread());
    ensure!(adopted > 0, "{} holds none of this model's weights", paths[0].display());
    Ok(EngineWeights { files: joined(paths)?, findings: findings.lines() })
}

/// An engine may quantise a tied head apart from the embedding table. Gives the name of the head that this adds.
fn untie_head(tensors: &mut BTreeMap<String, Stored>, pack: &mut Pack) -> Option<String> {
    if tensors.keys().any(|name| name.ends_with(HEAD)) {
        return None;
    }
    let (name, table) = tensors.iter().find(|(name, _)| name.ends_with(TABLE))?;
    let head = if name.starts_with("llm.") { format!("llm.{HEAD}") } else { HEAD.to_owned() };
    pack.take(&head, &table.shape)?;
    tensors.insert(head.clone(), table.without_engines());
    Some(head)
}

/// Also gives the name under which to report the tensor.
fn examine(pack: &mut Pack, conversion: &Conversion, name: &str, original: &Tensor) -> Result<(String, Checked)> {
    let checked = |entry: Entry| -> Result<_> {
        let target = Target::new(original, entry.kind.as_deref());
        let outcome = check(&entry.read()?, &target, &conversion.changes(name), conversion.rotated_head_size(name));
        Ok((entry.name, outcome))
    };
    if let Some(entry) = pack.take(name, &original.size()) {
        return checked(entry);
    }
    // Without a head, llama.cpp uses the embedding table, which is right if the checkpoint's two are equal.
    let table = (pack.is_gguf && name.ends_with(HEAD)).then(|| pack.take(TABLE, &original.size())).flatten();
    let as_head = table.map(checked).transpose()?.filter(|(_, outcome)| outcome.problem.is_none());
    Ok(as_head.unwrap_or_else(|| (name.to_owned(), Checked::unusable("is missing".into()))))
}

/// A model that is too large for f32 keeps its matrices in f16, which rounds far less than quantised kernels do.
fn compact(values: Tensor, original: Tensor, is_large: bool) -> Tensor {
    match is_large && values.dim() > 1 {
        true if values.equal(&original.to_kind(Kind::Float)) => original,
        true => values.to_kind(Kind::Half),
        false => values,
    }
}

fn report(findings: &Findings, count: usize, unread: &[&str]) {
    findings.lines().iter().for_each(|line| progress::say(format!("warning: --weights: {line}")));
    let sound = count - findings.tensors();
    progress::note(format!(
        "--weights: {sound} of {count} tensors are the checkpoint's, within what their types explain"
    ));
    if !unread.is_empty() {
        progress::note(format!("--weights: neither checked nor used: {}", some_of(unread)));
    }
}

fn joined(paths: &[PathBuf]) -> Result<String> {
    let absolute = paths.iter().map(|path| Path::canonicalize(path)).collect::<Result<Vec<_>, _>>()?;
    let list = std::env::join_paths(absolute).context("--weights: a path has a colon in it; rename the file")?;
    Ok(list.to_string_lossy().into_owned())
}
