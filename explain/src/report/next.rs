//! What the user should do next.

use layerbisect_compare::{Advice, Explanation, Report, Side, Verdict};
use layerbisect_dump::words::some_of;
use layerbisect_dump::{Part, Site, Tap};

use super::causes::flag;
use crate::backend::Step;
use crate::exact::ExactCauses;
use crate::port::Port;
use crate::search::{Diagnosis, Finding};

const AFTER_A_CAUSE: &str = "Make that change, dump again and compare.";

impl Diagnosis<'_> {
    /// `report` has the final verdict, and still compare's advice.
    pub(super) fn next(&self, port: &Port, report: &Report, explanation: &Explanation, exact: &ExactCauses) -> String {
        let (precision, has_causes) = (self.residuals.precision, !explanation.causes.is_empty());
        // A tie after a resemblance may be among look-alikes of the same bug.
        let resemblance = self.found.resemblance.as_ref();
        let tie =
            self.found.tie.as_ref().filter(|tie| resemblance.is_none_or(|other| tie.first_step <= other.steps[0]));
        let rivals: Vec<&str> = match tie {
            Some(tie) => tie.hypotheses.iter().map(|hypothesis| hypothesis.key.as_str()).collect(),
            None => exact.rivals.iter().map(String::as_str).collect(),
        };
        if rivals.len() > 1 {
            let wrong = tie.map(|tie| self.residuals.step(tie.first_step));
            return format!(
                "{} fit equally well, so none is named. Try a longer prompt or a finer precision{}.",
                rivals.join(" and "),
                finer_taps(port, wrong).map(|taps| format!(", or dump {taps}")).unwrap_or_default()
            );
        }
        if let Some(finding) = resemblance {
            let advice = self.after_a_resemblance(finding);
            return if has_causes { format!("{AFTER_A_CAUSE} {advice}") } else { advice };
        }
        let compares_advice = report.advice().iter().filter(|advice| !matches!(advice, Advice::Explain { .. }));
        let (compares_advice, hypothesis) =
            (Advice::paragraph(compares_advice), self.residuals.replays.backend.hypothesis_noun());
        let has_layer_taps = report.taps.iter().any(|tap| tap.tap.site.layer().is_some());
        match report.verdict {
            _ if report.details.step.shape.is_some() && !self.has_only_an_origin() => format!(
                "No {hypothesis} reproduces this step, so look at how the port loads, splits and runs that part. \
                 `--repro DIR` writes the step as a unit test."
            ),
            _ if explanation.step.is_some() => {
                let wrong = self.found.start_of_unexplained(&self.residuals).map(|step| self.residuals.step(step));
                format!(
                    "No {hypothesis} reproduces this step. `--repro DIR` writes it as a unit test{}.",
                    finer_taps(port, wrong).map(|taps| format!("; to narrow it down, dump {taps}")).unwrap_or_default()
                )
            }
            _ if has_causes => AFTER_A_CAUSE.into(),
            Verdict::Diverged if precision > report.precision => format!(
                "Pass --precision {precision} if the port is quantised: at {precision}, every step's own error is rounding."
            ),
            _ if !self.found.not_reproduced.is_empty() => compares_advice,
            Verdict::Diverged => format!("No {hypothesis} reproduces this. {compares_advice}"),
            Verdict::Noise if report.argmax.is_none() || has_layer_taps => {
                format!(
                    "No {hypothesis} shows under the noise either. A longer prompt and other picture sizes test more."
                )
            }
            _ => report.next.clone(),
        }
    }

    fn after_a_resemblance(&self, finding: &Finding) -> String {
        format!(
            "The error at {} resembles `--fault {}`, but beside {} rounding a look-alike would fit as well, so it is not \
             named. Try a longer prompt, a finer precision, or --weights for a quantised port.",
            self.residuals.step(finding.steps[0]).to,
            flag(&finding.candidate),
            self.residuals.precision
        )
    }
}

/// Asks for the taps that would cut the wrong step into smaller ones, if the port lacks any.
fn finer_taps(port: &Port, wrong: Option<&Step>) -> Option<String> {
    let Step { from, to, layers, .. } = wrong?;
    let lacks = |tap: &Tap| !port.has(*tap);
    let mut missing = port.pair.taps(Side::Reference);
    missing.retain(|tap| tap.decode == to.decode && Some(tap.site) > *from && tap.site < to.site);
    missing.retain(|tap| lacks(tap) && !tap.site.is_integer() && !tap.site.is_route());
    if let Some(layer) = to.site.layer().filter(|_| layers.len() == 1) {
        let blocks = [Part::Attn, Part::Mlp].map(|part| Site::Layer(layer, part).tap(to.decode));
        missing.extend(blocks.into_iter().filter(|block| block < to && lacks(block)));
    }
    missing.sort();
    missing.dedup();
    (!missing.is_empty()).then(|| some_of(&Vec::from_iter(missing.iter().map(Tap::to_string))))
}
