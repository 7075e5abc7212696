//! Finds the mistakes that reproduce a port's error.
//!
//! It starts in `precision`, which settles how much rounding is allowed. `order` picks the steps, and `group` searches
//! some of them together, at first on their `first_rows`. `guesses` and `fit` find each hypothesis's value. `extent`
//! finds the layers of one that was proved, and `pin` says what it can where none was.

mod extent;
mod findings;
mod first_rows;
mod fit;
mod group;
mod guesses;
mod jumps;
mod non_finite;
mod order;
mod phases;
mod pin;
mod precision;
mod same_function;
mod shortlist;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::rc::Rc;

use layerbisect_compare::{Report, Status};
use layerbisect_dump::{Precision, Site};

pub use extent::Finding;
pub use findings::Findings;
pub use order::Search;
pub use phases::in_prompt_only;
pub use pin::Pin;
pub use precision::diagnose;

use crate::backend::Backend;
use crate::budget;
use crate::hypothesis::Candidates;
use crate::progress::Progress;
use crate::proof::Claim;
use crate::proof::thresholds::PLAIN_LEVEL;
use crate::residuals::{Noise, Replays, Residuals};

/// What the search found in one port.
pub struct Diagnosis<'a> {
    pub(crate) residuals: Residuals<'a>,
    pub(crate) found: Findings,
    /// The quantiser whose weights the replays use.
    pub(crate) quantiser: Option<String>,
    pin: OnceCell<Option<(Pin, f64)>>,
}

/// Whether one step's own error is rounding at this precision. `None` if it can't be replayed.
pub fn is_rounding(backend: &dyn Backend, step: usize, precision: Precision) -> Option<bool> {
    let residuals = Residuals::new(Rc::new(Replays::new(backend, &Progress::hidden())), precision);
    Some(residuals.residual(step, Candidates::HEALTHY, Noise::Own)?.excess() <= 1.0)
}

impl<'a> Diagnosis<'a> {
    /// The mistakes that were named and can be replayed.
    pub fn mistakes(&self) -> Candidates {
        self.found.mistakes()
    }

    /// The one at which the steps were judged. It is not the report's if that was only assumed and did not fit.
    pub fn precision(&self) -> Precision {
        self.residuals.precision
    }

    pub fn has_unexplained_step(&self) -> bool {
        self.found.unexplained(&self.residuals).next().is_some()
    }

    /// Whether more hypotheses, or less noise, may find a bug where this search named none.
    pub fn leaves_room_for_a_bug(&self) -> bool {
        let Findings { named, tie, resemblance, examined, .. } = &self.found;
        let has_layer_steps = examined.iter().any(|&step| self.residuals.step(step).to.site.layer().is_some());
        let is_coarse = self.residuals.precision == Precision::Q4 && has_layer_steps;
        let is_raised = |&step: &usize| {
            let is_of_prompts_layers =
                !self.residuals.step(step).to.decode && self.residuals.step(step).layers.len() == 1;
            is_of_prompts_layers
                && self.residuals.left(step, Candidates::HEALTHY).is_some_and(|left| left.level() > PLAIN_LEVEL)
        };
        named.is_empty() && tie.is_none() && (resemblance.is_some() || is_coarse || examined.iter().any(is_raised))
    }

    /// Where the error of the first unexplained step lies, and the share of it that this explains.
    pub(crate) fn pin(&self) -> Option<&(Pin, f64)> {
        let find = || pin::pin(&self.residuals, self.found.start_of_unexplained(&self.residuals)?, &self.mistakes());
        self.pin.get_or_init(find).as_ref()
    }

    /// Whether the error was pinned, but to no more than the block that it comes out of.
    pub(crate) fn has_only_an_origin(&self) -> bool {
        matches!(self.pin.get(), Some(Some((pin, _))) if pin.is_origin())
    }

    /// A mistake in the prompt also shows in the decode steps, so those are examined only after a healthy prompt.
    fn at(residuals: Residuals<'a>, report: &Report) -> Self {
        let has_exact_bug = report.tap.is_some_and(|tap| matches!(tap.site, Site::Ids | Site::Positions));
        let search = |decode| Search::new(&residuals, has_exact_bug).run(&suspects(&residuals, report, decode));
        let mut prompt = search(false);
        let (all, first) = (prompt.mistakes(), prompt.first_marked());
        let failure = report.tap.and_then(|tap| report.tap_report(tap)).filter(|tap| tap.status == Status::Diverged);
        if let Some(failure) =
            failure.filter(|failure| first.is_some_and(|step| residuals.step(step).to == failure.tap))
        {
            prompt.keep_as_named(|Finding { candidate, steps }| {
                let claim = Claim::new(&residuals, steps, candidate, all.other_than(candidate));
                Some(steps[0]) != first || claim.reaches_the_worst_rows(&failure.errors)
            });
        }
        if prompt.first_marked().is_some() || prompt.unexplained(&residuals).next().is_some() {
            return Self::of(residuals, prompt);
        }
        let found = phases::joined(&residuals, prompt, search(true));
        Self::of(residuals, found)
    }

    fn of(residuals: Residuals<'a>, found: Findings) -> Self {
        Self { residuals, found, quantiser: None, pin: OnceCell::new() }
    }
}

/// The steps of the prompt or of decoding that are worth a replay.
fn suspects(residuals: &Residuals, report: &Report, decode: bool) -> Vec<usize> {
    let mut suspects = Vec::new();
    for (index, step) in residuals.replays.backend.steps().iter().enumerate() {
        let has_passed = report.tap_report(step.to).is_some_and(|tap| tap.status <= Status::Noise);
        if step.to.decode == decode && (step.is_text() || !has_passed || budget::is_cheap(step)) {
            suspects.push(index);
        }
    }
    suspects
}
