//! Overrules compare's verdict where the replays know better.

use layerbisect_compare::{Report, Status, TapReport, Verdict};
use layerbisect_dump::{Part, Site, Tap};

use crate::hypothesis::Candidates;
use crate::proof::thresholds::{OVERRULING, ROW_LIMITS, WRONG_ROW};
use crate::residuals::{Noise, quantile};
use crate::search::Diagnosis;

/// A row has a mistake's signature if that is at least this share of the largest row's.
const FAINTEST_SIGNATURE: f32 = 0.02;

impl Diagnosis<'_> {
    /// The first step that no cause explains. To overrule a pass, it must be beyond doubt.
    pub(super) fn first_unexplained(&self, report: &Report) -> Option<usize> {
        let step = self.found.unexplained(&self.residuals).next()?;
        let (residuals, mistakes) = (&self.residuals, self.mistakes());
        // Rows that repeat a token round alike, so a draw or two can show far less noise in all of them than the port has.
        let stays_wrong = || residuals.residual_by_many_draws(step, &mistakes).is_none_or(|left| left.excess() > 1.0);
        let is_beyond_doubt = || residuals.excess(step, &mistakes) > OVERRULING && stays_wrong();
        (report.verdict == Verdict::Diverged || is_beyond_doubt())
            .then(|| self.found.start_of_unexplained(residuals))?
    }

    /// Moves the verdict to the first wrong step, unless something before it is wrong that has no step.
    pub(super) fn place(&self, step: usize, report: &mut Report) {
        // An error below f32's rounding makes no tap wrong until it has grown.
        let to = self.residuals.step(step).to;
        let is_visible = |tap: &&TapReport| tap.tap >= to && tap.status != Status::Match;
        let tap = report.tap_report(to).and_then(|_| report.taps.iter().find(is_visible)).map_or(to, |tap| tap.tap);

        let is_exact_failure = |tap: &&TapReport| {
            let is_input = matches!(tap.tap.site, Site::Ids | Site::Positions) && !tap.tap.decode;
            tap.status == Status::Diverged && (is_input || !tap.ranks.is_empty())
        };
        let exact_failure = report.taps.iter().find(is_exact_failure).map(|failure| failure.tap);
        let not_replayed = report.tap.filter(|&tap| self.step_to(tap).is_none());
        match exact_failure.into_iter().chain(not_replayed).min().filter(|&earlier| earlier < tap) {
            Some(earlier) if report.tap != Some(earlier) => report.diverge_at(earlier, None),
            None if report.tap != Some(tap) => {
                let onset = self.wrong_rows(step).and_then(|rows| report.layout.classify(tap, &rows, WRONG_ROW));
                report.diverge_at(tap, onset);
            }
            _ => {}
        }
    }

    /// Whether every failing tap was replayed in a short step of its own, and found to add only rounding: well within
    /// the limit, and no more than the port's other layers add.
    pub(super) fn clears(&self, report: &Report) -> bool {
        let (residuals, mistakes) = (&self.residuals, self.mistakes());
        let is_cleared = |failure: &TapReport| {
            // A route that does no harm to its layer's output is no bug.
            let tap = match failure.tap.site {
                Site::Layer(layer, Part::Router | Part::Experts) => {
                    Site::Layer(layer, Part::Out).tap(failure.tap.decode)
                }
                _ => failure.tap,
            };
            let Some(step) = self.step_to(tap) else { return false };
            let is_short = residuals.step(step).layers.len() <= 1 && residuals.step(step).from.is_some();
            let rise = residuals.rise(&[step], &self.found.peers(residuals, step), Candidates::HEALTHY);
            is_short
                && rise.is_none_or(|rise| rise < OVERRULING)
                && failure.first_non_finite().is_none()
                && failure.ranks.is_empty()
        };
        residuals.precision == report.precision
            && report.taps.iter().filter(|tap| tap.status == Status::Diverged).all(is_cleared)
            && self.found.examined.iter().all(|&step| residuals.excess(step, &mistakes) < 1.0 / OVERRULING)
    }

    /// On a pass, a step's own noise hides less than the floor of its tap, which holds all earlier rounding too.
    pub(super) fn lower_blind_spot(&self, report: &mut Report) {
        let compared =
            report.taps.iter().map(|tap| tap.tap).filter(|tap| !tap.site.is_integer() && !tap.site.is_route());
        let noise = |tap: Tap| Some(self.residuals.float_evidence(self.step_to(tap)?)?.relative_noise());
        let noises: Option<Vec<f64>> =
            compared.filter(|tap| !matches!(tap.site, Site::Pixels | Site::Logits)).map(noise).collect();
        if let (Verdict::Noise, Some(noise)) = (report.verdict, noises.and_then(|all| all.into_iter().reduce(f64::max)))
        {
            let ours = OVERRULING * ROW_LIMITS[0].1 * noise;
            report.blind_below = Some(report.blind_below.map_or(ours, |compares| compares.min(ours)));
        }
    }

    fn step_to(&self, tap: Tap) -> Option<usize> {
        self.found.examined.iter().copied().find(|&step| self.residuals.step(step).to == tap)
    }

    /// Each row's error in units of its noise. A mistake under the noise shows its rows better in its own signature.
    fn wrong_rows(&self, step: usize) -> Option<Vec<f32>> {
        let (replays, own) = (&self.residuals.replays, self.residuals.residual(step, Candidates::HEALTHY, Noise::Own)?);
        if own.excess() > 1.0 || replays.first_non_finite(step).is_some() {
            return Some(own.rows.clone());
        }
        let signature = &*replays.exact(step, &self.mistakes())? - &*replays.exact(step, Candidates::HEALTHY)?;
        let sizes: Vec<f32> =
            signature.outer_iter().map(|row| row.fold(0.0, |most, value| value.abs().max(most))).collect();
        let unit = FAINTEST_SIGNATURE * quantile(&sizes, 1.0) as f32 / WRONG_ROW;
        (unit > 0.0).then(|| sizes.iter().map(|size| size / unit).collect())
    }
}
