//! The whole `compare` command.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::Result;

use crate::ci::{self, Case, CaseResult};
use crate::render::{emit_files, emit_suite};
use crate::{CiOptions, Options, emit, overwrites};

/// Judges two dumps or two suites, prints the result and writes the report files.
pub fn run(reference: &Path, ours: &Path, options: &Options, ci: &CiOptions) -> Result<ExitCode> {
    let inputs: Vec<&Path> = [reference, ours].into_iter().chain(ci.baseline.as_deref()).collect();
    overwrites::refuse(options, &[("--junit", ci.junit.as_deref()), ("--markdown", ci.markdown.as_deref())], &inputs)?;
    let start = Instant::now();
    let (cases, code) = judge_and_print(reference, ours, options, ci).inspect_err(|error| {
        // Or the job would show the files of an earlier run. A failure to write them must not hide `error`.
        let _ = emit_files(&[Case::alone(ours, CaseResult::Error(format!("{error:#}")), start)], ci);
    })?;
    emit_files(&cases, ci).map(|()| code)
}

fn judge_and_print(reference: &Path, ours: &Path, options: &Options, ci: &CiOptions) -> Result<(Vec<Case>, ExitCode)> {
    let suite = ci::case_names(reference, options);
    let cases = ci::judge_all(reference, ours, suite.as_ref(), options, ci)?;
    let code = match cases.first().and_then(Case::report).filter(|_| suite.is_none()) {
        Some(report) => emit(report, options)?,
        None => emit_suite(&cases, options)?,
    };
    Ok((cases, code))
}
