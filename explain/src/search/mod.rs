//! Finds the mistakes that reproduce a port's error.
//!
//! `order` picks the steps, `group` searches some of them together, at first on their `first_rows`, `guesses` and `fit`
//! find each hypothesis's value, `extent` finds the layers of one that was proved, and `pin` says what it can where
//! none was.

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
mod same_function;
mod shortlist;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::rc::Rc;

use layerbisect_compare::{PrecisionSource, Report, Status};
use layerbisect_dump::{Precision, Site};

pub use extent::Finding;
pub use findings::Findings;
pub use order::Search;
pub use phases::in_prompt_only;
pub use pin::Pin;

use crate::backend::{Backend, Observed};
use crate::budget;
use crate::hypothesis::Candidates;
use crate::progress::Progress;
use crate::proof::Claim;
use crate::proof::thresholds::{EXACT_ROW, PLAIN_LEVEL, QUIET_ROWS};
use crate::residuals::{Noise, Replays, Residual, Residuals, quantile};

/// What the search found in one port.
pub struct Diagnosis<'a> {
    pub(crate) residuals: Residuals<'a>,
    pub(crate) found: Findings,
    /// The quantiser whose weights the replays use.
    pub(crate) quantiser: Option<String>,
    pin: OnceCell<Option<(Pin, f64)>>,
}

/// Searches the port that `backend` replays. `report` is compare's.
pub fn diagnose<'a>(backend: &'a dyn Backend, report: &Report, progress: &Progress) -> Diagnosis<'a> {
    let replays = Rc::new(Replays::new(backend, progress));
    let at = |precision| Diagnosis::at(Residuals::new(replays.clone(), precision), report);
    if report.precision_source != PrecisionSource::Assumed {
        return with_own_weights(backend, report.precision, report, progress, || at(report.precision));
    }
    let ladder = [Precision::F32, report.precision, Precision::Q8, Precision::Q4];
    let skipped = usize::from(!has_exact_row(&Residuals::new(replays.clone(), report.precision)));
    let first = at(ladder[skipped]);
    if !first.has_unexplained_step() || progress.was_cut_short() || !first.is_noisy_throughout() {
        return first;
    }
    // The assumed precision gives way to a coarser one under which nothing is left unexplained.
    let coarser = ladder.into_iter().filter(|&coarser| coarser > first.residuals.precision);
    match coarser.map(at).find(|retry| !retry.has_unexplained_step() && !progress.was_cut_short()) {
        Some(retry) => with_own_weights(backend, retry.residuals.precision, report, progress, || retry),
        None => first,
    }
}

/// The noise of 4 bits hides much, and nearly all of it goes if the backend can tell how the port rounded its weights.
///
/// What is then left unexplained may be the port's other noise, such as that of a quantised cache. Unless it is shown
/// not to be, the `plain` diagnosis decides whether there is a bug.
fn with_own_weights<'a>(
    backend: &'a dyn Backend,
    precision: Precision,
    report: &Report,
    progress: &Progress,
    plain: impl FnOnce() -> Diagnosis<'a>,
) -> Diagnosis<'a> {
    progress.begin("looking for the port's quantiser", 1);
    let Some(name) =
        (precision == Precision::Q4 && !progress.must_stop()).then(|| backend.round_weights(true)).flatten()
    else {
        return plain();
    };
    let residuals = Residuals::new(Rc::new(Replays::new(backend, progress)), precision);
    let mut sharp = Diagnosis { quantiser: Some(name), ..Diagnosis::at(residuals, report) };
    // The noise of a quantised cache comes out of one block too, so an origin shows no bug.
    let is_pinned = || sharp.pin().is_some() && !sharp.has_only_an_origin();
    if !sharp.has_unexplained_step() || sharp.has_quiet_rows() || is_pinned() || progress.was_cut_short() {
        return sharp;
    }
    backend.round_weights(false);
    let mut plain = plain();
    let is_explained = !plain.has_unexplained_step() && !progress.was_cut_short();
    backend.round_weights(true);
    if !is_explained {
        return sharp;
    }
    // What a mistake leaves there is known not to be the weights' noise, so it may be the rest of another bug.
    let all = plain.mistakes();
    let fits_closely = |Finding { candidate, steps }: &Finding| {
        Claim::new(&sharp.residuals, steps, candidate, all.other_than(candidate)).is_no_look_alike()
    };
    plain.found.keep_as_named(fits_closely);
    if plain.found.named.is_empty() && plain.found.first_marked() == sharp.found.unexplained(&sharp.residuals).next() {
        // Both see the same step go wrong, and one sees its rows.
        sharp.found.resemblance = plain.found.resemblance;
        return sharp;
    }
    backend.round_weights(false);
    plain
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

    /// What the mistakes leave of each step that runs a text layer.
    fn left_in_layers(&self) -> impl Iterator<Item = Rc<Residual>> {
        let (residuals, mistakes) = (&self.residuals, self.mistakes());
        let layers = self.found.examined.iter().filter(|&&step| !residuals.step(step).layers.is_empty());
        layers.filter_map(move |&step| residuals.residual(step, &mistakes, Noise::Own))
    }

    /// Coarser rounding leaves no layer as quiet as a finer precision would.
    fn is_noisy_throughout(&self) -> bool {
        self.left_in_layers().all(|left| left.level() > 1.0)
    }

    /// Whether enough rows have no more than the drawn noise to show that the port has no other.
    fn has_quiet_rows(&self) -> bool {
        let rows: Vec<f32> = self.left_in_layers().flat_map(|left| left.rows.clone()).collect();
        quantile(&rows, QUIET_ROWS) <= PLAIN_LEVEL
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

/// Whether some row comes through one of the first layers exactly, which none does in 16-bit arithmetic.
fn has_exact_row(residuals: &Residuals) -> bool {
    let steps = residuals.replays.backend.steps();
    for step in (0..steps.len()).filter(|&step| steps[step].to.site.layer().is_some()).take(4) {
        let Some(left) = residuals.residual(step, Candidates::HEALTHY, Noise::Own) else { continue };
        let Some(Observed::Floats { rows, first_row }) = residuals.replays.observed(step).map(Rc::as_ref) else {
            continue;
        };
        // A row of zeros is exact in any arithmetic.
        let mut rows = rows.outer_iter().zip(&left.rows[*first_row..]);
        if rows.any(|(row, &error)| error < EXACT_ROW && row.iter().any(|&value| value != 0.0)) {
            return true;
        }
    }
    false
}
