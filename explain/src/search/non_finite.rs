//! NaN or Inf in a step may be an overflow, or come from a mistake that makes the replay blow up too.

use super::fit::Fitter;
use super::group::Found;
use super::guesses::Hints;
use crate::hypothesis::{Candidate, Candidates, Parameter, Scoped, Setting};
use crate::proof::Overflow;
use crate::residuals::{Residuals, is_finite};

/// Nothing, if the mistakes that are `known` blow up already.
pub fn cause(residuals: &Residuals, step: usize, known: &Candidates) -> Found {
    let blows_up = |mistakes: &Candidates| {
        residuals.replays.exact(step, mistakes).is_some_and(|rows| !rows.outer_iter().all(is_finite))
    };
    if blows_up(known) {
        return Found::Nothing;
    }
    let steps = [step];
    let (mut overflow, mut guesses) = (None, Vec::new());
    for scoped in residuals.replays.hypotheses(&steps) {
        if scoped.hypothesis.traits.is_overflow {
            let Scoped { hypothesis, layers } = scoped;
            overflow = Some(Candidate::new(hypothesis, Setting::default(), layers));
        } else if matches!(scoped.hypothesis.parameter, Parameter::None) {
            guesses.extend(Hints::default().guesses(&scoped));
        }
    }
    guesses.retain(|guess| blows_up(&known.with(guess)));
    // Blowing up is not enough: only the port's finite rows tell a mistake from an overflow.
    let healthy_loss = residuals.loss(&steps, known);
    match (Fitter::new(residuals, &steps, known).best_of(guesses), overflow) {
        (Some(rival), _) if rival.loss < healthy_loss => Found::Proved(Candidates::of(&rival.candidate)),
        (Some(rival), Some(overflow)) if rival.loss == healthy_loss => {
            Found::Tied(vec![overflow.hypothesis, rival.candidate.hypothesis])
        }
        (_, Some(overflow)) if (Overflow { residuals, step, known, overflow: &overflow }).is_proved() => {
            Found::Proved(Candidates::of(&overflow))
        }
        _ => Found::Nothing,
    }
}
