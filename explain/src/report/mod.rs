//! Writes a diagnosis into compare's report.

mod causes;
mod next;
mod repro;
mod verdict;
mod wrong_step;

use anyhow::Result;
use layerbisect_compare::{Cause, Explanation, Report, Verdict};
use layerbisect_dump::Tap;

pub use causes::exact_cause;
pub use repro::Repro;

use crate::port::Port;
use crate::search::Diagnosis;

/// What was recognised in the ids and positions, which have no noise and need no replay.
#[derive(Default)]
pub struct ExactCauses {
    pub causes: Vec<(Tap, Cause)>,
    /// Mistakes that would each give the port's ids, where none could be singled out.
    pub rivals: Vec<String>,
}

/// Whether replays can add anything to compare's report. They can't to a match, or to a dump that was taken wrongly.
pub fn needs_replays(report: &Report) -> bool {
    let is_miscaptured = report.verdict == Verdict::Inconclusive && report.capture.is_some();
    report.verdict != Verdict::Match && !is_miscaptured
}

impl Diagnosis<'_> {
    /// Adds the explanation, overrules the verdict where the replays know better, and writes the first wrong step.
    pub fn write_into(
        &self,
        report: &mut Report,
        port: &Port,
        exact: &ExactCauses,
        repro: Option<&Repro>,
    ) -> Result<()> {
        let (precision, mistakes) = (self.residuals.precision, self.mistakes());
        let unexplained = self.first_unexplained(report);
        let first_wrong = self.found.first_marked().into_iter().chain(unexplained).min();
        if precision > report.precision {
            report
                .notices
                .push(format!("The port's rounding looks like {precision}'s; if it is, pass --precision {precision}."));
        }
        if let Some(step) = first_wrong {
            self.place(step, report);
        } else if report.verdict == Verdict::Diverged && self.clears(report) {
            report.conclude(Verdict::Noise);
            report.notices.push(
                "Each step's own error is rounding; the larger errors later on are that rounding, amplified.".into(),
            );
        }

        let causes = self.causes(exact);
        let step = unexplained.and_then(|step| wrong_step::describe(&self.residuals, port, step, &mistakes));
        let explanation = Explanation { cause: causes.first().cloned(), causes, step };
        report.next = self.next(port, report, &explanation, exact);
        report.explanation = Some(explanation);
        match (repro, first_wrong) {
            (Some(repro), Some(step)) => report.notices.push(repro.write(self, port, step)?),
            (Some(_), None) => report.notices.push(Repro::NOTHING_WRITTEN.into()),
            (None, _) => {}
        }
        Ok(())
    }

    /// In the order that data flows.
    fn causes(&self, exact: &ExactCauses) -> Vec<Cause> {
        let (mut causes, all) = (exact.causes.clone(), self.mistakes());
        for finding in &self.found.named {
            let tap = self.residuals.step(finding.steps[0]).to;
            causes.push((tap, causes::replayed_cause(&self.residuals, finding, &all)));
        }
        causes.sort_by_key(|(tap, _)| *tap);
        causes.into_iter().map(|(_, cause)| cause).collect()
    }
}
