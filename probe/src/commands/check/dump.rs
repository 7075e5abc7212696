//! `layerbisect check MODEL OURS`.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use layerbisect_compare::{Advice, Pair, compare};
use layerbisect_dump::{Dump, NameMap, Part, Precision, Site, Tap};
use layerbisect_server::looks_like;

use super::key::Key;
use super::reference::Scorer;
use super::{Cache, given, model_of_reference, open_checkpoint, say_rounding};
use crate::checkpoint::Checkpoint;
use crate::cli::CheckCli;
use crate::commands::explain::Explain;
use crate::progress::note;

const GIVEN: &str = "The reference was run on the port's own ids and image rows, so the tokenizer, the template and the \
                     tower are not checked. Pass the request, as in --prompt TEXT --image FILE, to check those too.";

pub fn run(cli: &CheckCli, path: &Path, cache: &Cache) -> Result<ExitCode> {
    let ours = Dump::open_with(path, &NameMap::from_arguments(&cli.compare.map)?)?;
    ensure!(
        !ours.is_empty(),
        "{}: holds no tap; name files like ids.i32 and layer.0.out.f32, or use --map",
        path.display()
    );
    let (checkpoint, workspace) = (open_checkpoint(cli, &[path])?, cache.workspace()?);
    let maker = Maker::new(cli, &checkpoint, &ours, cache, workspace.path())?;

    let stated = cli.compare.precision.or(ours.manifest().and_then(|manifest| manifest.precision));
    let mut reference = maker.reference(&floors(stated))?;
    let is_unknown = stated.is_none() && cli.compare.floor_from.is_none();
    let at_bf16 =
        is_unknown.then(|| compare(&Pair::open(&reference, path, &cli.compare)?, &cli.compare)).transpose()?;
    let mut advice = at_bf16.iter().flat_map(|report| report.advice());
    let may_be_quantised = advice.any(|advice| matches!(advice, Advice::Quantised { .. }));
    if may_be_quantised {
        reference = maker.reference(&[Precision::Bf16, Precision::Q8, Precision::Q4])?;
    }
    drop(maker);

    let model = model_of_reference(cli);
    let explain =
        Explain { model: &model, search: &cli.search, options: &cli.compare, adapts_precision: may_be_quantised };
    let explained = explain.run(&reference, path);
    cache.trim();
    let mut explained = explained?;
    let report = &mut explained.report;
    if let Some(at_bf16) = at_bf16 {
        let seen = Some(report.precision).filter(|precision| precision.is_quantised());
        say_rounding(report, seen.or(looks_like(&at_bf16)));
    }
    if !cli.input.are_given() {
        report.notices.push(GIVEN.into());
    }
    explained.emit(&cli.compare)
}

/// Quantised engines often compute in bf16, and an f32 port needs no floor.
fn floors(stated: Option<Precision>) -> Vec<Precision> {
    match stated.unwrap_or(Precision::Bf16) {
        Precision::F32 => Vec::new(),
        precision if precision.is_quantised() => vec![Precision::Bf16, precision],
        precision => vec![precision],
    }
}

/// Gives the one reference that this port needs, from the cache if it can.
struct Maker<'a> {
    cli: &'a CheckCli,
    checkpoint: &'a Checkpoint,
    cache: &'a Cache,
    workspace: &'a Path,
    flags: Vec<String>,
    key: String,
    scorer: OnceCell<Scorer>,
}

impl<'a> Maker<'a> {
    fn new(
        cli: &'a CheckCli,
        checkpoint: &'a Checkpoint,
        ours: &Dump,
        cache: &'a Cache,
        workspace: &'a Path,
    ) -> Result<Self> {
        let mut key = Key::of_model(cli, checkpoint)?;
        let width = checkpoint.config()?.of_text_model().or("hidden_size", 0)?;
        let mut flags = [cli.input.flags(), like_the_port(ours, width)].concat();
        flags.iter().for_each(|flag| key.add(flag));
        if cli.input.are_given() {
            // A chat's file may name pictures, so it is the request that counts and not the file.
            let request = cli.input.read()?;
            key.add(serde_json::to_vec(&request.describe()?)?);
            request.pictures.iter().try_for_each(|picture| picture.file().map(|bytes| key.add(bytes)))?;
            cli.input.video.iter().chain(&cli.input.inputs_from).try_for_each(|path| key.add_files(path))?;
        } else {
            let inputs = workspace.join("inputs");
            given::write(ours, &checkpoint.config()?, &inputs)?;
            let written = Dump::open(&inputs)?;
            written
                .taps()
                .filter_map(|tap| written.tensor(tap))
                .for_each(|tensor| key.add(tensor.bytes(0..tensor.len())));
            flags.push(format!("--inputs-from={}", inputs.display()));
        }
        Ok(Self { cli, checkpoint, cache, workspace, flags, key: key.finish(), scorer: OnceCell::new() })
    }

    /// One that has at least these floors.
    fn reference(&self, floors: &[Precision]) -> Result<PathBuf> {
        let mut floors = BTreeSet::from_iter(floors.iter().map(|precision| precision.name()));
        if let Some(path) = self.cache.find(&self.key)
            && let Some(manifest) = Dump::open(&path).ok().and_then(|dump| dump.manifest().cloned())
        {
            let measured = Vec::from_iter(manifest.floors.keys().filter_map(|run| run.parse::<Precision>().ok()));
            if floors.iter().all(|floor| measured.iter().any(|precision| precision.name() == *floor)) {
                return Ok(path);
            }
            floors.extend(measured.iter().map(|precision| precision.name()));
        }
        let floors = if floors.is_empty() { "none".into() } else { Vec::from_iter(floors).join(",") };
        note(format!("making the reference (floors: {floors}); the next run takes it from the cache"));
        if self.scorer.get().is_none() {
            _ = self.scorer.set(Scorer::start(self.cli, self.checkpoint, false)?);
        }
        let dump = self.workspace.join("dump");
        let output = [format!("--floor={floors}"), format!("--dump={}", dump.display())];
        self.scorer.get().expect("it was started").run(&[&self.flags[..], &output].concat())?;
        self.cache.keep(&self.key, &dump)
    }
}

/// The flags with which `reference` dumps every tap and decode step that the port has. `width` is the model's.
fn like_the_port(ours: &Dump, width: usize) -> Vec<String> {
    let mut taps = String::from("--taps=layers");
    if ours.taps().any(|tap| matches!(tap.site, Site::Layer(_, Part::Attn | Part::Mlp))) {
        taps += ",*.attn,*.mlp";
    }
    if ours.taps().any(|tap| tap.site == Site::Logits) {
        taps += ",logits";
    }
    let steps = |tap: Tap| match tap.site {
        Site::Ids | Site::Argmax => Some(ours.tensor(tap)?.len()),
        Site::Embed | Site::FinalNorm | Site::Layer(_, Part::Out) => ours.tensor(tap)?.len().checked_div(width),
        _ => None,
    };
    let steps = ours.taps().filter(|tap| tap.decode).find_map(steps);
    vec![taps, format!("--decode={}", steps.unwrap_or(0))]
}
