//! What both backends are given for one run of `--explain`.

use anyhow::Result;
use layerbisect_compare::{Explanation, Options, Pair, Report, compare};
use layerbisect_dump::Precision;
use layerbisect_explain::{Backend, Diagnosis, Progress, Repro, diagnose};

#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub pair: &'a Pair,
    pub repro: Option<&'a Repro>,
    pub progress: &'a Progress,
    /// If given, a port that turns out to be quantised is compared again with these, at the precision that it shows.
    pub options_to_adapt: Option<&'a Options>,
}

impl Job<'_> {
    pub fn diagnose<'b>(&self, backend: &'b dyn Backend, report: &mut Report) -> Result<Diagnosis<'b>> {
        let diagnosis = diagnose(backend, report, self.progress);
        if let Some(options) = self.options_to_adapt.filter(|_| diagnosis.precision() > report.precision) {
            *report = self.compare_at(diagnosis.precision(), options)?;
        }
        Ok(diagnosis)
    }

    fn compare_at(&self, precision: Precision, options: &Options) -> Result<Report> {
        let mut report = compare(self.pair, &Options { precision: Some(precision), ..options.clone() })?;
        report.explanation = Some(Explanation::default());
        Ok(report)
    }
}
