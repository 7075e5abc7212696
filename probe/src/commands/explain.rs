//! `probe --explain REF OURS`: compare's report, with the cause.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Pair, Side, compare, emit};

use crate::cli::Cli;
use crate::explain::explain;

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
    explain(&model, &pair, &mut report, cli.repro.as_deref())?;
    emit(&report, &cli.compare)
}
