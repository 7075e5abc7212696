//! `layerbisect check`: makes the reference, compares and explains, for a dump or for a server.

mod cache;
mod chats;
mod dump;
mod given;
mod key;
mod reference;
mod server;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::CommandFactory;
use layerbisect_compare::{Advice, PrecisionSource, Report, Verdict};
use layerbisect_dump::Precision;

use crate::checkpoint::Checkpoint;
use crate::cli::{CheckCli, ModelArgs};
use crate::progress::note;
use cache::Cache;

pub fn run(cli: &CheckCli) -> Result<ExitCode> {
    if let Some(completions) = cli.completions {
        return super::print(&completions.text(CheckCli::command()));
    }
    let cache = Cache::open(cli.cache_limit)?;
    if cli.clear_cache {
        note(format!("removed {:.1} MB of references from {}", cache.clear()? as f64 / 1e6, cache.path().display()));
    }
    cli.search.check_files()?;
    match (&cli.model.name, &cli.ours, &cli.server.url) {
        (Some(_), Some(ours), _) => dump::run(cli, ours, &cache),
        (Some(_), None, Some(url)) => server::run(cli, url, &cache),
        (None, ..) if cli.clear_cache => Ok(ExitCode::SUCCESS),
        _ => bail!("check wants MODEL, and then a dump or --server URL (see layerbisect check --help)"),
    }
}

/// Fails before any long work if the report would be written over one of the `inputs`.
fn open_checkpoint(cli: &CheckCli, inputs: &[&Path]) -> Result<Checkpoint> {
    let checkpoint = cli.model.checkpoint(None)?;
    let own = checkpoint.folder.iter().chain(&cli.model.weights).chain(&cli.search.hypothesis).map(AsRef::as_ref);
    cli.compare.refuse_overwrites(&Vec::from_iter(own.chain(cli.input.files()).chain(inputs.iter().copied())))?;
    Ok(checkpoint)
}

/// The reference's manifest names the weights, and `reference` has reported on them.
fn model_of_reference(cli: &CheckCli) -> ModelArgs {
    ModelArgs { weights: Vec::new(), ..cli.model.clone() }
}

/// In place of compare's notice that bf16 was assumed.
fn say_rounding(report: &mut Report, looks_like: Option<Precision>) {
    report.precision_source = PrecisionSource::Assumed;
    report.notices.retain(|notice| notice != Advice::BF16_IS_ASSUMED);
    let allowed = report.precision;
    // A bug in every row looks like coarser rounding.
    let notice = match looks_like.filter(|seen| report.verdict != Verdict::Diverged || !seen.is_quantised()) {
        Some(seen) if seen.is_quantised() => format!(
            "No precision was stated. The rounding looks like {seen}'s, so that much was allowed. If the weights are \
             not quantised, so much error is a bug: pass --precision bf16."
        ),
        Some(seen) if seen == allowed => format!("No precision was stated. The rounding looks like {seen}'s."),
        Some(seen) => format!(
            "No precision was stated. The rounding looks like {seen}'s, and {allowed}'s was allowed; --precision {seen} is stricter."
        ),
        None => format!(
            "No precision was stated, and the error may hide how the port rounds. Rounding at {allowed} was allowed."
        ),
    };
    report.notices.insert(0, notice);
}
