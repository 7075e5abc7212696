//! NaN or Inf in a step is an overflow, unless some other fault makes the replay blow up too.

use tch::Tensor;

use super::fit::Fitter;
use super::lab::Lab;
use super::search::Outcome;
use crate::faults::{self, Faults, Injection, Values};
use crate::tensors::to_host;

/// Named from NaN and Inf alone: no replay reproduces another engine's overflow.
pub const OVERFLOW: &str = "f16-overflow";

/// Nothing, if the faults that are `known` blow up already.
pub fn cause(lab: &Lab, step: usize, known: &Faults) -> Outcome {
    let blows_up = |faults: &Faults| lab.exact(step, faults).is_some_and(|rows| first_in(&rows).is_some());
    if blows_up(known) {
        return Outcome::Nothing;
    }
    let panel = [step];
    let (fitter, healthy_loss) = (Fitter::new(lab, &panel, known), lab.loss(&panel, known));
    let fixed = faults::all().filter(|fault| matches!(fault.values, Values::None));
    let guesses = fixed.flat_map(|fault| fitter.first_guesses(fault));
    // Blowing up is not enough: only the port's finite rows tell a fault from an overflow.
    match fitter.best_of(guesses.filter(|guess| blows_up(&known.with(guess.clone())))) {
        Some(rival) if rival.loss < healthy_loss => Outcome::Proved(vec![rival.injection]),
        Some(rival) if rival.loss == healthy_loss => Outcome::Tied(vec![OVERFLOW, rival.injection.fault.id]),
        _ => Outcome::Proved(Vec::from_iter(overflow(lab, step))),
    }
}

fn overflow(lab: &Lab, step: usize) -> Option<Injection> {
    let fault = faults::all().find(|fault| fault.id == OVERFLOW)?;
    let layers = lab.steps[step].to.site.layer().map(|layer| [layer].into());
    Some(Injection { fault, setting: fault.default_setting(lab.model(), 0), layers })
}

/// The port's first row with NaN or Inf in this step's output.
pub fn first_non_finite(lab: &Lab, step: usize) -> Option<usize> {
    let (ours, present) = lab.replayer.port.floats(lab.steps[step].to)?;
    first_in(&ours).map(|row| present.start + row)
}

fn first_in(rows: &Tensor) -> Option<usize> {
    to_host::<bool>(&rows.isfinite().all_dim(1, false)).into_iter().position(|is_finite| !is_finite)
}
