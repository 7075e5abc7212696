//! Writes a diagnosis into compare's report.

use layerbisect_compare::{Advice, Cause, Explanation, Report, Status, TapReport, Verdict};
use layerbisect_dump::{Part, Site, Stage, Tap};

use super::diagnosis::Diagnosis;
use super::evidence::quantile;
use super::exact::Recognised;
use super::lab::Lab;
use super::non_finite::first_non_finite;
use super::wording;
use crate::faults::{Edit, Faults};

pub const NO_REPRO: &str = "No replayed step is wrong, so --repro wrote nothing.";

/// With no fault to show for it, a step must be this far over its limit to overrule a pass, and every step this far
/// under it to overrule a failure.
const OVERRULING: f64 = 1.5;

pub struct Conclusion<'a> {
    pub lab: &'a Lab<'a>,
    pub diagnosis: &'a Diagnosis,
    pub recognised: &'a [Recognised],
    /// Every way in which the ids could have come about.
    pub stories: &'a [Vec<Recognised>],
}

impl Conclusion<'_> {
    /// Returns the first step that is wrong.
    pub fn write_into(&self, report: &mut Report) -> Option<usize> {
        let (lab, diagnosis) = (self.lab, self.diagnosis);
        let had_failed = report.verdict == Verdict::Diverged;
        let is_beyond_doubt = |&step: &usize| had_failed || diagnosis.excess(lab, step) > OVERRULING;
        let unexplained = diagnosis.first_unexplained(lab).filter(is_beyond_doubt);
        let first_wrong = diagnosis.first_marked().into_iter().chain(unexplained).min();

        let causes = self.causes();
        if lab.precision > report.precision {
            let precision = lab.precision;
            report
                .notices
                .push(format!("The port's rounding looks like {precision}'s; if it is, pass --precision {precision}."));
        }
        match first_wrong {
            Some(step) => self.place(step, report),
            None if had_failed && self.clears(report) => {
                report.conclude(Verdict::Noise);
                report.notices.push(
                    "Each step's own error is rounding; the larger errors later on are that rounding, amplified."
                        .into(),
                );
            }
            None => {}
        }
        let step = unexplained.and_then(|step| wording::unexplained_step(lab, step, &diagnosis.faults()));
        report.next = self.next(report, &causes, step.is_some());
        report.explanation = Some(Explanation { cause: causes.first().cloned(), causes, step });
        first_wrong
    }

    /// In the order that data flows.
    fn causes(&self) -> Vec<Cause> {
        let (lab, findings, all) = (self.lab, &self.diagnosis.findings, self.diagnosis.faults());
        let exact = self.recognised.iter().map(|found| {
            let site =
                if matches!(found.injection.fault.edit, Edit::Positions(_)) { Site::Positions } else { Site::Ids };
            (Tap::from(site), wording::recognised_cause(found, lab.model()))
        });
        let replayed = findings.iter().map(|finding| {
            let others = all.other_than(&finding.injection);
            (lab.steps[finding.steps[0]].to, wording::replayed_cause(lab, finding, &all, &others))
        });
        let mut causes: Vec<(Tap, Cause)> = exact.chain(replayed).collect();
        causes.sort_by_key(|(tap, _)| *tap);
        causes.into_iter().map(|(_, cause)| cause).collect()
    }

    /// Moves the verdict to the first wrong step, unless something before it is wrong that has no step.
    fn place(&self, step: usize, report: &mut Report) {
        let lab = self.lab;
        let was_replayed = |tap: Tap| self.diagnosis.examined.iter().any(|&step| lab.steps[step].to == tap);
        // An error below f32's rounding makes no tap wrong until it has grown.
        let to = lab.steps[step].to;
        let is_visible = |tap: &&TapReport| tap.tap >= to && tap.status != Status::Match;
        let tap = report.tap_report(to).and_then(|_| report.taps.iter().find(is_visible)).map_or(to, |tap| tap.tap);
        let exact_failure = report.taps.iter().find(|tap| {
            tap.status == Status::Diverged && matches!(tap.tap.site, Site::Ids | Site::Positions) && !tap.tap.decode
        });
        let earlier = exact_failure
            .map(|failure| failure.tap)
            .into_iter()
            .chain(report.tap.filter(|&tap| !was_replayed(tap)))
            .min();
        match earlier.filter(|&earlier| earlier < tap) {
            Some(earlier) if report.tap != Some(earlier) => report.diverge_at(earlier, None),
            Some(_) => {}
            None if report.tap == Some(tap) => {}
            None => {
                let onset = self.wrong_rows(step).and_then(|rows| report.layout.classify(tap, &rows, wording::WRONG));
                report.diverge_at(tap, onset);
            }
        }
    }

    /// Each row's error in units of its noise. A fault under the noise shows its rows better in its own signature.
    fn wrong_rows(&self, step: usize) -> Option<Vec<f32>> {
        let (lab, healthy) = (self.lab, Faults::default());
        let own = lab.remainder(step, &healthy)?;
        let signature = || {
            let difference = lab.exact(step, &self.diagnosis.faults())? - lab.exact(step, &healthy)?;
            let sizes: Vec<f32> = crate::tensors::to_host(&difference.abs().amax(1, false));
            let faint = 0.02 * quantile(&sizes, 1.0) as f32 / wording::WRONG;
            (faint > 0.0).then(|| sizes.iter().map(|size| size / faint).collect())
        };
        if own.excess > 1.0 || first_non_finite(lab, step).is_some() { Some(own.rows) } else { signature() }
    }

    /// Whether every failing tap was replayed in a short step of its own, and found to add only rounding: within the
    /// limit, and no more than the port's other layers add.
    fn clears(&self, report: &Report) -> bool {
        let (lab, examined) = (self.lab, &self.diagnosis.examined);
        let is_cleared = |tap: Tap| {
            examined.iter().copied().find(|&step| lab.steps[step].to == tap).is_some_and(|step| {
                let rise = lab.rise(&[step], &self.diagnosis.alike(lab, step), &Faults::default());
                let is_short = lab.steps[step].text_layers(lab.model()).len() <= 1 && lab.steps[step].from.is_some();
                is_short && rise.is_none_or(|rise| rise < OVERRULING)
            })
        };
        lab.precision == report.precision
            && report
                .taps
                .iter()
                .all(|tap| tap.status != Status::Diverged || is_cleared(tap.tap) && tap.first_non_finite().is_none())
            && examined.iter().all(|&step| self.diagnosis.excess(lab, step) < 1.0 / OVERRULING)
    }

    fn next(&self, report: &Report, causes: &[Cause], has_step: bool) -> String {
        let port = self.lab.replayer.port;
        let finer = match report.tap.map(|tap| tap.site) {
            Some(Site::Layer(layer, _)) if !port.has(Site::Layer(layer, Part::Attn)) => {
                format!("every layer.N.out, and layer.{layer}.attn and layer.{layer}.mlp")
            }
            Some(site) if site.stage() == Stage::Inputs => "pixels and the tower's taps".into(),
            _ => "every layer.N.out".into(),
        };
        let rivals: Vec<&str> = match &self.diagnosis.tie {
            Some((ids, _)) => ids.clone(),
            None if self.recognised.is_empty() => {
                self.stories.iter().filter_map(|story| Some(story.last()?.injection.fault.id)).collect()
            }
            None => Vec::new(),
        };
        if let Some(likeness) = self.diagnosis.likeness.as_ref().filter(|_| rivals.len() < 2) {
            return wording::likeness(self.lab, likeness, !causes.is_empty());
        }
        match report.verdict {
            _ if rivals.len() > 1 => format!(
                "{} fit equally well, so none is named. Try a longer prompt or a finer precision, or dump {finer}.",
                rivals.join(" and ")
            ),
            _ if has_step => format!(
                "No fault in the catalogue reproduces this step. `--repro DIR` writes it as a unit test; to narrow it down, dump {finer}."
            ),
            _ if !causes.is_empty() => "Make that change, dump again and compare.".into(),
            Verdict::Diverged if self.lab.precision > report.precision => {
                format!("Pass --precision {0} if the port is quantised: at {0}, every step's own error is rounding.", self.lab.precision)
            }
            Verdict::Diverged => {
                let suspects = report.advice().iter().filter(|advice| !matches!(advice, Advice::Explain { .. }));
                format!("No fault in the catalogue reproduces this. {}", Advice::paragraph(suspects))
            }
            Verdict::Noise if report.argmax.is_none() || report.taps.iter().any(|tap| tap.tap.site.layer().is_some()) => {
                "No fault in the catalogue shows under the noise either. A longer prompt and other picture sizes test more.".into()
            }
            _ => report.next.clone(),
        }
    }
}
