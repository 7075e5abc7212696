//! Engines run a prompt and a decode step with different kernels, so a mistake may be in either or in both.

use super::extent::{Extent, Finding};
use super::findings::{Findings, Tie};
use crate::hypothesis::{Candidate, Candidates};
use crate::proof::thresholds::{OVERRULING, RIVAL_ODDS};
use crate::residuals::{Noise, Residuals};

/// Joins what was found in the decode steps to a prompt in which nothing was.
///
/// The search of the prompt may have missed a faint mistake. So one that was found in decode steps is said to be in
/// those alone only if the prompt speaks against it. And it is not named at all if it would show in a prompt that does.
pub fn joined(residuals: &Residuals, prompt: Findings, mut decode: Findings) -> Findings {
    let offered = residuals.replays.hypotheses(if decode.named.is_empty() { &[] } else { &prompt.examined });
    let others = Candidates::HEALTHY;
    let in_prompt = |candidate: &Candidate| {
        let (mistake, mut steps) = (Candidates::of(candidate), prompt.examined.clone());
        steps.retain(|&step| !residuals.replays.acting_in(step, &mistake).0.is_empty());
        let projection = residuals.project(&steps, &mistake, others, Noise::Healthy);
        (steps, projection)
    };
    for finding in std::mem::take(&mut decode.named) {
        if in_prompt(&finding.candidate).1.log_odds() <= -RIVAL_ODDS {
            continue;
        }
        let key = finding.candidate.hypothesis.unrestricted.as_ref();
        let Some(twin) = offered.iter().find(|scoped| Some(&scoped.hypothesis.key) == key) else {
            decode.named.push(finding);
            continue;
        };
        let candidate = Candidate { hypothesis: twin.hypothesis.clone(), ..finding.candidate.clone() };
        let (steps, projection) = in_prompt(&candidate);
        match projection.log_odds() {
            odds if odds <= -RIVAL_ODDS || projection.is_blank() => decode.named.push(finding),
            RIVAL_ODDS.. => {
                let extent = Extent { residuals, among: &prompt.examined, others };
                decode.named.push(extent.of(&Finding { candidate, steps }));
            }
            _ => {
                let hypotheses = vec![candidate.hypothesis, finding.candidate.hypothesis];
                decode.tie = Some(Tie { hypotheses, first_step: finding.steps[0] });
            }
        }
    }
    Findings {
        examined: [prompt.examined, decode.examined].concat(),
        not_reproduced: [prompt.not_reproduced, decode.not_reproduced].concat(),
        ..decode
    }
}

/// A mistake that was found in the prompt as one of the prompt alone, if a decode step of the same layer shows that.
/// `all` are the mistakes that were found.
pub fn in_prompt_only(residuals: &Residuals, finding: &Finding, all: &Candidates) -> Option<Candidate> {
    let (backend, Finding { candidate, steps }) = (residuals.replays.backend, finding);
    let to = residuals.step(steps[0]).to;
    (!to.decode && to.site.layer().is_some() && !residuals.replays.progress.must_stop()).then_some(())?;
    let step = backend.steps().iter().position(|step| step.to == to.site.tap(true))?;
    let restricted =
        Candidate { hypothesis: backend.in_prompt_only(&candidate.hypothesis)?.into(), ..candidate.clone() };
    // No decode step offers these, so they go to the backend as they are. Both make the cache as the port does.
    let excess = |mistakes: &Candidates| {
        let output = backend.replay(step, mistakes, None)?;
        Some(residuals.residual_beside(step, &output, Candidates::HEALTHY)?.excess())
    };
    (excess(all)? > OVERRULING && excess(&all.other_than(candidate).with(&restricted))? <= 1.0).then_some(restricted)
}
