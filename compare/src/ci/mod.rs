//! What a CI job needs around a comparison: suites of cases, a gate on argmax agreement, and report files.

mod baseline;
mod gate;
mod suite;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Result;

use crate::{Options, Pair, Report, compare};
use gate::Gatekeeper;
pub(crate) use suite::{Case, CaseResult, case_names, exit_code};

/// The flags that only `compare` has.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "CI")]
pub struct CiOptions {
    /// Exit 1 if a smaller share of rows than this choose the reference's next token, such as 0.95
    #[arg(long, value_name = "SHARE", value_parser = share, allow_negative_numbers = true)]
    min_agreement: Option<f64>,

    /// Exit 1 if a row that agrees in this baseline now differs by more than a near-tie
    #[arg(long, value_name = "FILE")]
    pub(crate) baseline: Option<PathBuf>,

    /// Record in the --baseline file which rows agree today
    #[arg(long, requires = "baseline")]
    update_baseline: bool,

    /// Also write the result as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub(crate) junit: Option<PathBuf>,

    /// Also write the result as Markdown, for a job summary
    #[arg(long, value_name = "FILE")]
    pub(crate) markdown: Option<PathBuf>,
}

fn share(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..=1.0).contains(share)).ok_or("wants a share from 0 to 1, such as 0.95")
}

/// Judges two dumps, or the cases of two suites.
pub(crate) fn judge_all(
    reference: &Path,
    ours: &Path,
    suite: Option<&BTreeSet<String>>,
    options: &Options,
    ci: &CiOptions,
) -> Result<Vec<Case>> {
    let mut gatekeeper = Gatekeeper::new(ci)?;
    let mut cases = match suite {
        Some(names) => suite::run(reference, ours, names, options, &mut gatekeeper)?,
        None => {
            let start = Instant::now();
            let report = judge(reference, ours, &gatekeeper.name_alone(reference)?, options, &mut gatekeeper)?;
            vec![Case::alone(ours, CaseResult::Compared(Box::new(report)), start)]
        }
    };
    gatekeeper.save_if_passed(&mut cases)?;
    Ok(cases)
}

/// `name` is the case's in the baseline.
fn judge(reference: &Path, ours: &Path, name: &str, options: &Options, gatekeeper: &mut Gatekeeper) -> Result<Report> {
    let pair = Pair::open(reference, ours, options)?;
    let mut report = compare(&pair, options)?;
    report.gate = gatekeeper.check(name, &pair, &report)?;
    Ok(report)
}
