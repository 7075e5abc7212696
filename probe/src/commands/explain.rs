//! `probe --explain REF OURS`: compare's report, with the cause.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Explanation, Pair, Side, compare, emit};
use layerbisect_explain::{Repro, needs_replays};

use crate::backend::explain;
use crate::cli::Cli;

pub fn run(cli: &Cli, reference: &Path, ours: &Path) -> Result<ExitCode> {
    let pair = Pair::open(reference, ours, &cli.compare)?;
    let mut report = compare(&pair, &cli.compare)?;

    let manifest = pair.dump(Side::Reference).manifest();
    let named = manifest.and_then(|manifest| manifest.model.as_deref());
    let advice =
        format!("pass the checkpoint, as in `probe MODEL --explain {} {}`", reference.display(), ours.display());
    ensure!(
        cli.model.name.is_some() || named.is_some(),
        "{} does not say which model made it; {advice}",
        reference.display()
    );
    let model = cli.model.load(manifest);
    let model = if cli.model.name.is_some() {
        model?
    } else {
        model.with_context(|| format!("cannot load REF's model; {advice}"))?
    };

    let findings = model.engine_weights.iter().flat_map(|weights| &weights.findings);
    report.notices.extend(findings.map(|finding| format!("In the engine's weights, {finding}.")));
    let repro = cli.repro.as_deref().map(|folder| Repro::new(folder, &pair)).transpose()?;
    if needs_replays(&report) {
        explain(&model, &pair, &mut report, repro.as_ref())?;
    } else {
        report.explanation = Some(Explanation::default());
        report.notices.extend(repro.map(|_| Repro::NOTHING_WRITTEN.to_owned()));
    }
    emit(&report, &cli.compare)
}
