//! `probe --explain REF OURS`: compare's report, with the cause.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Explanation, Pair, Report, Side, compare, emit};
use layerbisect_dump::{Manifest, Site};
use layerbisect_explain::{Repro, needs_replays};

use crate::backend::worker::Loading;
use crate::backend::{native, worker};
use crate::checkpoint::{BUILT_IN, Checkpoint};
use crate::cli::Cli;
use crate::models::Model;

pub fn run(cli: &Cli, reference: &Path, ours: &Path) -> Result<ExitCode> {
    for path in &cli.hypothesis {
        ensure!(path.exists(), "--hypothesis {}: there is no such file or folder", path.display());
    }
    let pair = Pair::open(reference, ours, &cli.compare)?;
    let mut report = compare(&pair, &cli.compare)?;
    report.explanation = Some(Explanation::default());
    let repro = cli.repro.as_deref().map(|folder| Repro::new(folder, &pair)).transpose()?;

    let manifest = pair.dump(Side::Reference).manifest();
    let advice =
        format!("pass the checkpoint, as in `probe MODEL --explain {} {}`", reference.display(), ours.display());
    let is_given = cli.model.name.is_some();
    ensure!(
        is_given || manifest.is_some_and(|manifest| manifest.model.is_some()),
        "{} does not say which model made it; {advice}",
        reference.display()
    );
    let blamed = |error: anyhow::Error| {
        if is_given { error } else { error.context(format!("cannot load REF's model; {advice}")) }
    };
    let checkpoint = cli.model.checkpoint(manifest).map_err(blamed)?;
    let files = checkpoint.folder.iter().chain(&cli.hypothesis).cloned().chain(cli.model.weights_like(manifest));
    let files: Vec<_> = files.chain([reference, ours].map(Path::to_owned)).collect();
    cli.compare.refuse_overwrites(&files.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
    let revision = checkpoint.revision();
    if let Some((own, recorded)) = revision.as_deref().zip(manifest.and_then(Manifest::revision))
        && own != recorded
    {
        report
            .notices
            .push(format!("The replays are of revision {own} of the model, and the reference of {recorded}."));
    }
    let config = checkpoint.config().map_err(blamed)?;
    let runs_its_own_code = cli.trust_remote_code && config.has("auto_map");
    let is_ours = !runs_its_own_code
        && cli.hypothesis.is_empty()
        && Model::has_family(&config.need::<String>("model_type").map_err(blamed)?);
    let loading = Loading {
        revision: revision.filter(|_| Checkpoint::is_on_the_hub(&checkpoint.name)),
        model: checkpoint.name,
        weights: cli.model.weights_like(manifest),
        reports_weights: !is_ours && !cli.model.weights.is_empty(),
        device: crate::device::name(cli.model.device),
        weight_budget: cli.model.weight_budget,
        trust_remote_code: cli.trust_remote_code,
        hypotheses: cli.hypothesis.clone(),
    };

    let decoded = pair.ids(Side::Reference, Site::Ids.tap(true)).map_or(0, |ids| ids.values.len());
    let rows = report.ids.len();
    let load = || cli.model.load(manifest).and_then(|model| model.text.check_cache(rows, decoded).map(|()| model));
    match is_ours.then(load) {
        Some(Ok(model)) => {
            let findings = model.engine_weights.iter().flat_map(|weights| &weights.findings);
            report.notices.extend(findings.map(|finding| format!("In the engine's weights, {finding}.")));
            if has_work(&mut report, repro.as_ref()) {
                let leaves_room = native::explain(&model, &pair, &mut report, repro.as_ref())?;
                drop(model);
                if leaves_room || has_unexplained_step(&report) {
                    worker::second_look(&loading, &pair, &mut report);
                }
            }
        }
        // transformers may know a setting of this family that we don't. If it fails too, our own reason is the clearer.
        Some(Err(refusal)) => {
            let is_explained = loading.model != BUILT_IN
                && needs_replays(&report)
                && worker::explain(&loading, &pair, &mut report, repro.as_ref()).is_ok();
            if !is_explained {
                return Err(blamed(refusal));
            }
        }
        None if has_work(&mut report, repro.as_ref()) => {
            if let Err(error) = worker::explain(&loading, &pair, &mut report, repro.as_ref()) {
                report.notices.push("No step was replayed, so this is compare's result alone.".into());
                emit(&report, &cli.compare)?;
                return Err(error).context("--explain");
            }
        }
        None => {}
    }
    emit(&report, &cli.compare)
}

/// NaN and Inf don't count, since any edit would fit them.
fn has_unexplained_step(report: &Report) -> bool {
    let step = report.explanation.as_ref().and_then(|explanation| explanation.step.as_ref());
    step.is_some_and(|step| report.tap_report(step.tap).is_none_or(|tap| tap.first_non_finite().is_none()))
}

/// Says so where `--repro` will have nothing to write.
fn has_work(report: &mut Report, repro: Option<&Repro>) -> bool {
    if !needs_replays(report) && repro.is_some() {
        report.notices.push(Repro::NOTHING_WRITTEN.to_owned());
    }
    needs_replays(report)
}
