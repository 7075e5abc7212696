//! Settles how much rounding the port is allowed: its precision if none is stated, and its own weights at 4 bits.

use std::rc::Rc;

use layerbisect_compare::{PrecisionSource, Report};
use layerbisect_dump::Precision;

use super::{Diagnosis, Finding};
use crate::backend::{Backend, Observed};
use crate::hypothesis::Candidates;
use crate::progress::Progress;
use crate::proof::Claim;
use crate::proof::thresholds::{EXACT_ROW, PLAIN_LEVEL, QUIET_ROWS};
use crate::residuals::{Noise, Replays, Residual, Residuals, quantile};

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

impl Diagnosis<'_> {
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
