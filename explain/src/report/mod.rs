//! Writes a diagnosis into compare's report.

mod causes;
mod next;
mod repro;
mod rows;
mod verdict;
mod wrong_step;

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Result;
use layerbisect_compare::{Cause, Explanation, Report, Tested, Verdict};
use layerbisect_dump::Tap;
use layerbisect_dump::words::some_of;

pub use causes::exact_cause;
pub use repro::Repro;

use crate::exact::ExactCauses;
use crate::hypothesis::{Candidate, Candidates, Hypothesis, Setting};
use crate::port::Port;
use crate::search::Diagnosis;
use crate::worded::Worded;

/// Whether replays can add anything to compare's report. They can't to a match, or to a dump that was taken wrongly.
pub fn needs_replays(report: &Report) -> bool {
    let is_miscaptured = report.verdict == Verdict::Inconclusive && report.capture.is_some();
    report.verdict != Verdict::Match && !is_miscaptured
}

/// Says that the time limit has ended the search. What it has not looked at has earned no pass.
pub fn out_of_time(report: &mut Report) {
    if std::mem::replace(&mut report.details.steps.out_of_time, true) {
        return;
    }
    let left = Vec::from_iter(report.details.steps.not_examined.iter().map(Tap::to_string));
    let left =
        if left.is_empty() { "every hypothesis was tried".into() } else { format!("it examined {}", some_of(&left)) };
    report.notices.push(format!("--time-limit ended the search before {left}."));
    if report.verdict != Verdict::Diverged {
        report.conclude(Verdict::Inconclusive);
    }
    if report.explanation.as_ref().is_none_or(|explanation| explanation.causes.is_empty()) {
        report.next = "Raise --time-limit, or use a shorter prompt.".into();
    }
}

impl Diagnosis<'_> {
    fn was_cut_short(&self) -> bool {
        self.residuals.replays.progress.was_cut_short()
    }

    /// Adds the explanation, overrules the verdict where the replays know better, and writes the first wrong step.
    pub fn write_into(
        &self,
        report: &mut Report,
        port: &Port,
        exact: &ExactCauses,
        repro: Option<&Repro>,
    ) -> Result<()> {
        let precision = self.residuals.precision;
        let unexplained = self.first_unexplained(report);
        let first_wrong = self.found.first_marked().into_iter().chain(unexplained).min();
        if precision > report.precision {
            report
                .notices
                .push(format!("The port's rounding looks like {precision}'s; if it is, pass --precision {precision}."));
        }
        report.notices.extend(self.quantiser.iter().map(|name| {
            format!("The port's weights are rounded to {name}. The replays use the same, which takes their noise away.")
        }));
        if let Some(step) = first_wrong {
            self.place(step, report);
        } else if report.verdict == Verdict::Diverged && !self.was_cut_short() && self.clears(report) {
            report.conclude(Verdict::Noise);
            report.notices.push(
                "Each step's own error is rounding; the larger errors later on are that rounding, amplified.".into(),
            );
        }

        self.lower_blind_spot(report);
        self.list_steps(report, first_wrong);
        let causes: Vec<Cause>;
        (causes, report.details.causes) = self.causes(exact).into_iter().map(|one| (one.cause, one.details)).unzip();
        self.group_by_expert(report, port, first_wrong);
        let described = unexplained.and_then(|step| wrong_step::describe(self, port, report, step));
        let (step, details) = described.unzip();
        report.details.step = details.unwrap_or_default();
        report.details.hypotheses = self.users_hypotheses(&report.details.steps.wrong);
        let explanation = Explanation { cause: causes.first().cloned(), causes, step };
        report.next = self.next(port, report, &explanation, exact);
        report.explanation = Some(explanation);
        if self.was_cut_short() {
            let steps = self.residuals.replays.backend.steps().iter().map(|step| step.to);
            report.details.steps.not_examined =
                steps.filter(|tap| !report.details.steps.replayed.contains(tap)).collect();
            out_of_time(report);
        }
        match (repro, first_wrong) {
            (Some(repro), Some(step)) => report.notices.push(repro.write(self, port, step)?),
            (Some(_), None) => report.notices.push(Repro::NOTHING_WRITTEN.into()),
            (None, _) => {}
        }
        Ok(())
    }

    /// The first wrong step's own error shows its experts better than the tap's, which holds earlier errors too.
    fn group_by_expert(&self, report: &mut Report, port: &Port, first_wrong: Option<usize>) {
        let Some(step) = first_wrong.filter(|&step| report.tap == Some(self.residuals.step(step).to)) else { return };
        report.experts = wrong_step::by_expert(&self.residuals, port, step);
    }

    /// How each of the user's own hypotheses fares in the wrong steps, or in all if none is wrong.
    fn users_hypotheses(&self, wrong: &[Tap]) -> Vec<Tested> {
        let (residuals, all) = (&self.residuals, self.mistakes());
        let mut steps = self.found.examined.clone();
        steps.retain(|&step| wrong.is_empty() || wrong.contains(&residuals.step(step).to));
        let tested = |hypothesis: &Rc<Hypothesis>| {
            let candidate = Candidate::new(hypothesis.clone(), Setting::default(), None);
            let left = residuals.share_left(&steps, &Candidates::of(&candidate), Candidates::HEALTHY);
            Tested::new(
                hypothesis.key.split_once(':').unwrap_or_default().1.into(),
                all.has(&hypothesis.key),
                (1.0 - left).max(0.0),
            )
        };
        residuals.replays.backend.users_hypotheses().iter().map(tested).collect()
    }

    fn list_steps(&self, report: &mut Report, first_wrong: Option<usize>) {
        let (found, steps) = (&self.found, &mut report.details.steps);
        let taps = |steps: &[usize]| Vec::from_iter(steps.iter().map(|&step| self.residuals.step(step).to));
        let mut wrong: BTreeSet<usize> = found.unexplained(&self.residuals).filter(|_| first_wrong.is_some()).collect();
        wrong.extend(found.named.iter().chain(&found.resemblance).flat_map(|finding| &finding.steps));
        wrong.extend(found.first_marked().into_iter().chain(first_wrong));
        steps.wrong = taps(&Vec::from_iter(wrong));
        steps.replayed = taps(&found.examined);
        steps.not_reproduced = taps(&found.not_reproduced);
        if !steps.not_reproduced.is_empty() {
            report.notices.push(format!(
                "A healthy replay does not reproduce the reference at {}, so nothing is claimed about those steps. \
                 Check that MODEL is the checkpoint that made REF, with the same release of transformers.",
                some_of(&Vec::from_iter(steps.not_reproduced.iter().map(Tap::to_string)))
            ));
        }
    }

    /// In the order that data flows.
    fn causes(&self, exact: &ExactCauses) -> Vec<Worded> {
        let (mut causes, all) = (exact.causes.clone(), self.mistakes());
        for finding in &self.found.named {
            let tap = self.residuals.step(finding.steps[0]).to;
            causes.push((tap, causes::replayed_cause(&self.residuals, finding, &all)));
        }
        causes.sort_by_key(|(tap, _)| *tap);
        causes.into_iter().map(|(_, cause)| cause).collect()
    }
}
