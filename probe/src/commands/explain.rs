//! `probe --explain REF OURS`: compare's report, with the cause.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use layerbisect_compare::{Explanation, Options, Pair, Report, Side, compare, emit};
use layerbisect_dump::{Manifest, Site};
use layerbisect_explain::{Progress, Repro, needs_replays};

use crate::backend::worker::Loading;
use crate::backend::{Job, native, worker};
use crate::checkpoint::{BUILT_IN, Checkpoint};
use crate::cli::{ModelArgs, SearchArgs};
use crate::models::Model;
use crate::progress;

pub struct Explain<'a> {
    pub model: &'a ModelArgs,
    pub search: &'a SearchArgs,
    pub options: &'a Options,
    /// Whether a port that states no precision may pass at the coarser one that it shows.
    pub adapts_precision: bool,
}

pub struct Explained {
    pub report: Report,
    /// Why the report is compare's alone.
    failure: Option<Error>,
}

impl Explained {
    pub fn emit(self, options: &Options) -> Result<ExitCode> {
        let code = emit(&self.report, options)?;
        self.failure.map_or(Ok(code), Err)
    }
}

impl Explain<'_> {
    pub fn run(&self, reference: &Path, ours: &Path) -> Result<Explained> {
        let Self { model: flags, search, options, .. } = self;
        let deadline = search.time_limit.map(|limit| Instant::now() + limit);
        search.check_files()?;
        let pair = Pair::open(reference, ours, options)?;
        let mut report = compare(&pair, options)?;
        report.explanation = Some(Explanation::default());
        let repro = search.repro.as_deref().map(|folder| Repro::new(folder, &pair)).transpose()?;

        let manifest = pair.dump(Side::Reference).manifest();
        let advice =
            format!("pass the checkpoint, as in `probe MODEL --explain {} {}`", reference.display(), ours.display());
        let is_given = flags.name.is_some();
        ensure!(
            is_given || manifest.is_some_and(|manifest| manifest.model.is_some()),
            "{} does not say which model made it; {advice}",
            reference.display()
        );
        let blamed = |error: Error| {
            if is_given { error } else { error.context(format!("cannot load REF's model; {advice}")) }
        };
        let checkpoint = flags.checkpoint(manifest).map_err(blamed)?;
        let files = checkpoint.folder.iter().chain(&search.hypothesis).cloned().chain(flags.weights_like(manifest));
        let files: Vec<_> = files.chain([reference, ours].map(Path::to_owned)).collect();
        options.refuse_overwrites(&files.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        let mut notices = Vec::from_iter(other_revision(&checkpoint, manifest));
        let is_ours = self.has_own_forward(&checkpoint).map_err(blamed)?;
        let loading = self.loading(checkpoint, manifest, is_ours);

        let decoded = pair.ids(Side::Reference, Site::Ids.tap(true)).map_or(0, |ids| ids.values.len());
        let rows = report.ids.len();
        let load = || flags.load(manifest).and_then(|model| model.text.check_cache(rows, decoded).map(|()| model));
        let own_model = is_ours.then(load);
        let progress = Progress::new(progress::ticking_bar("explain"), deadline);
        let options_to_adapt = self.adapts_precision.then_some(*options);
        let job = Job { pair: &pair, repro: repro.as_ref(), progress: &progress, options_to_adapt };
        let mut failure = None;
        match own_model {
            Some(Ok(model)) => {
                let findings = model.engine_weights.iter().flat_map(|weights| &weights.findings);
                notices.extend(findings.map(|finding| format!("In the engine's weights, {finding}.")));
                if has_work(&mut report, job) {
                    let leaves_room = native::explain(&model, job, &mut report)?;
                    drop(model);
                    if leaves_room || has_unexplained_step(&report) {
                        worker::second_look(&loading, job, &mut report);
                    }
                }
            }
            // transformers may know a setting of this family that we don't. If it fails too, our own reason is the clearer.
            Some(Err(refusal)) => {
                let is_explained = loading.model != BUILT_IN
                    && needs_replays(&report)
                    && worker::explain(&loading, job, &mut report).is_ok();
                if !is_explained {
                    return Err(blamed(refusal));
                }
            }
            None if has_work(&mut report, job) => {
                failure = worker::explain(&loading, job, &mut report).context("--explain").err();
                notices
                    .extend(failure.iter().map(|_| "No step was replayed, so this is compare's result alone.".into()));
            }
            None => {}
        }
        report.notices.extend(notices);
        Ok(Explained { report, failure })
    }

    fn has_own_forward(&self, checkpoint: &Checkpoint) -> Result<bool> {
        let config = checkpoint.config()?;
        let runs_its_own_code = self.search.trust_remote_code && config.has("auto_map");
        Ok(!runs_its_own_code
            && self.search.hypothesis.is_empty()
            && Model::has_family(&config.need::<String>("model_type")?))
    }

    fn loading(&self, checkpoint: Checkpoint, manifest: Option<&Manifest>, is_ours: bool) -> Loading {
        Loading {
            revision: checkpoint.hub_revision(),
            model: checkpoint.name,
            weights: self.model.weights_like(manifest),
            reports_weights: !is_ours && !self.model.weights.is_empty(),
            device: crate::device::name(self.model.device),
            weight_budget: self.model.weight_budget(),
            trust_remote_code: self.search.trust_remote_code,
            hypotheses: self.search.hypothesis.clone(),
        }
    }
}

fn other_revision(checkpoint: &Checkpoint, manifest: Option<&Manifest>) -> Option<String> {
    let (own, recorded) = (checkpoint.revision()?, manifest?.revision()?);
    (own != recorded)
        .then(|| format!("The replays are of revision {own} of the model, and the reference of {recorded}."))
}

/// NaN and Inf don't count, since any edit would fit them.
fn has_unexplained_step(report: &Report) -> bool {
    let step = report.explanation.as_ref().and_then(|explanation| explanation.step.as_ref());
    step.is_some_and(|step| report.tap_report(step.tap).is_none_or(|tap| tap.first_non_finite().is_none()))
}

/// Says so where `--repro` will have nothing to write.
fn has_work(report: &mut Report, job: Job) -> bool {
    if !needs_replays(report) && job.repro.is_some() {
        report.notices.push(Repro::NOTHING_WRITTEN.to_owned());
    }
    needs_replays(report)
}
