//! The one pass over the data. Nothing here depends on the precision, so its result can be judged at several.

mod added;
mod best_logits;
mod next_tokens;
mod routes;

use std::collections::BTreeMap;
use std::sync::OnceLock;

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use layerbisect_dump::{Site, Tap};
use rayon::prelude::*;

use crate::align::Aligned;
use crate::metrics::{BadReference, RowErrors, View, non_finite_rows, row_errors};
use crate::{Parting, words};
pub(crate) use next_tokens::{Candidates, NextTokens, greedy};
use next_tokens::{first_parting, logit_spread, prompt_candidates};
pub(crate) use routes::Routes;

/// Below this many bytes the pass is over before a progress bar could be read.
const QUIET_BYTES: u64 = 1 << 30;

/// A way to measure a float tap's error.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Measure {
    /// Of each whole row.
    Rows,
    /// The part of a layer's that the layer before it did not have.
    Added,
    /// Of each row's best logits, as a share of this spread of all logits.
    BestLogits { spread: f64 },
}

/// How one dump differs from the reference.
#[derive(Debug, Default)]
pub(crate) struct Measured {
    pub floats: BTreeMap<Tap, RowErrors>,
    added: BTreeMap<Tap, RowErrors>,
    best_logits: BTreeMap<Tap, RowErrors>,
    pub choices: BTreeMap<Tap, NextTokens>,
    /// Of a mixture of experts, in the order of its layers.
    pub routes: Vec<Routes>,
    /// Taps that could not be compared but hold NaN or Inf, which is a finding on its own.
    pub non_finite: BTreeMap<Tap, RowErrors>,
    pub parting: Option<Parting>,
    same_length: bool,
    prompt_candidates: OnceLock<Vec<Candidates>>,
}

impl Measured {
    pub fn take(reference: &Aligned, ours: &Aligned) -> Result<Self> {
        let parting = first_parting(reference, ours);
        let mut measured = Self { parting, same_length: reference.rows == ours.rows, ..Self::default() };
        let floats: Vec<_> = ours.views.iter().filter(|(tap, _)| !tap.site.is_integer()).collect();
        let progress = progress_bar(floats.iter().map(|(_, view)| size(view)).sum());
        let results: Vec<_> = floats
            .par_iter()
            .map(|&(&tap, view)| {
                let result = measured.float_tap(tap, reference.views.get(&tap), view);
                progress.inc(size(view));
                result
            })
            .collect();
        for ((&tap, _), result) in floats.into_iter().zip(results) {
            match result? {
                FloatTap::Compared(errors) => measured.floats.insert(tap, errors),
                FloatTap::NonFinite(errors) => measured.non_finite.insert(tap, errors),
                FloatTap::Unchecked => None,
            };
        }
        for tap in [false, true].map(|decode| Site::Argmax.tap(decode)) {
            let choices = NextTokens::of(reference, ours, tap, measured.comparable_rows(tap))?;
            measured.choices.extend(choices.map(|choices| (tap, choices)));
        }
        let added = |&tap: &Tap| Some((tap, added::errors(reference, ours, tap)?));
        measured.added = measured.floats.keys().filter_map(added).collect();
        for tap in [false, true].map(|decode| Site::Logits.tap(decode)) {
            let errors = measured.take_best_logits(reference, ours, tap);
            measured.best_logits.extend(errors.map(|errors| (tap, errors)));
        }
        if measured.same_length {
            measured.routes = Routes::all(reference, ours, measured.comparable_rows(Site::Ids.tap(true)));
        }
        Ok(measured)
    }

    /// As [`take`](Self::take), for a dump that is to set the floors.
    pub fn take_healthy(reference: &Aligned, healthy: &Aligned) -> Result<Self> {
        let path = healthy.dump.path().display();
        let [expected, ids] = [reference, healthy].map(|side| side.ids(Site::Ids.into()).map(|ids| ids.values));
        ensure!(
            expected.zip(ids).is_none_or(|(expected, ids)| expected == ids),
            "--floor-from {path}: its ids are not the reference's; dump the same request"
        );
        let measured = Self::take(reference, healthy)?;
        let mut all = measured.floats.iter().chain(&measured.non_finite).chain(&measured.best_logits);
        if let Some((tap, _)) = all.find(|(_, errors)| errors.relative.contains(&f32::INFINITY)) {
            return Err(anyhow!("--floor-from {path}: {tap} holds NaN or Inf, so this dump is not healthy"));
        }
        ensure!(
            !measured.floats.is_empty() || !measured.choices.is_empty() || !measured.best_logits.is_empty(),
            "--floor-from {path}: shares no tap with the reference that a floor could come from"
        );
        Ok(measured)
    }

    pub fn errors(&self, measure: Measure, tap: Tap) -> Option<&RowErrors> {
        match measure {
            Measure::Rows => self.floats.get(&tap),
            Measure::Added => self.added.get(&tap),
            Measure::BestLogits { .. } => self.best_logits.get(&tap),
        }
    }

    /// The errors of a tap's best logits, and their measure.
    pub fn best_logits(&self, reference: &Aligned, tap: Tap) -> Option<(Measure, &RowErrors)> {
        let errors = self.best_logits.get(&tap)?;
        Some((Measure::BestLogits { spread: self.logit_spread(reference) }, errors))
    }

    /// The standard deviation of the reference's logits in a typical row.
    pub fn logit_spread(&self, reference: &Aligned) -> f64 {
        logit_spread(self.prompt_candidates(reference))
    }

    /// The reference's candidates at every prompt row. Finding them among whole logits takes a pass of its own.
    pub fn prompt_candidates(&self, reference: &Aligned) -> &[Candidates] {
        match self.choices.get(&Site::Argmax.into()) {
            Some(choices) if choices.candidates.len() == reference.rows => &choices.candidates,
            _ => self.prompt_candidates.get_or_init(|| prompt_candidates(reference)),
        }
    }

    /// The rows of `tap` below this one had the same tokens fed on both sides.
    pub fn comparable_rows(&self, tap: Tap) -> usize {
        match self.parting {
            _ if tap.site.is_per_token() && !self.same_length => 0,
            Some(parting) if tap.decode => parting.step,
            _ => usize::MAX,
        }
    }

    fn take_best_logits(&self, reference: &Aligned, ours: &Aligned, tap: Tap) -> Option<RowErrors> {
        let errors = best_logits::errors(reference, ours, tap, self.comparable_rows(tap))?;
        let spread = Some(self.logit_spread(reference) as f32).filter(|&spread| spread > 0.0)?;
        let relative = |&error: &f32| if error.is_finite() { (error / spread).min(f32::MAX) } else { error };
        Some(RowErrors { relative: errors.absolute.iter().map(relative).collect(), ..errors })
    }

    fn float_tap(&self, tap: Tap, reference: Option<&View>, ours: &View) -> Result<FloatTap> {
        let end = self.comparable_rows(tap);
        let corresponds =
            |view: &&View| view.width == ours.width && (tap.site.is_per_token() || view.rows == ours.rows);
        let mut compared = None;
        if let Some(reference) = reference.filter(corresponds) {
            let errors = row_errors(reference, ours, end).map_err(|BadReference(row)| {
                let (origin, word) = (reference.tensor.origin(), words::row_word(tap));
                anyhow!("{origin}: the reference has NaN or Inf in {word} {row}; make it again, in f32")
            })?;
            let rows = errors.relative.iter().filter(|error| !error.is_nan()).count();
            if rows == ours.rows.len() || errors.relative.contains(&f32::INFINITY) {
                return Ok(FloatTap::Compared(errors));
            }
            compared = Some(errors).filter(|_| rows > 0);
        }
        let bad = non_finite_rows(ours);
        if bad.is_empty() {
            return Ok(compared.map_or(FloatTap::Unchecked, FloatTap::Compared));
        }
        let mut errors = compared.unwrap_or_default();
        errors.relative.resize(errors.relative.len().max(ours.rows.end), f32::NAN);
        bad.into_iter().for_each(|row| errors.relative[row] = f32::INFINITY);
        Ok(FloatTap::NonFinite(errors))
    }
}

enum FloatTap {
    Compared(RowErrors),
    NonFinite(RowErrors),
    Unchecked,
}

fn size(view: &View) -> u64 {
    (view.tensor.len() * view.tensor.dtype().size()) as u64
}

fn progress_bar(bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("comparing {wide_bar} {bytes}/{total_bytes}");
    match style {
        Ok(style) if bytes > QUIET_BYTES => {
            ProgressBar::new(bytes).with_style(style).with_finish(ProgressFinish::AndClear)
        }
        _ => ProgressBar::hidden(),
    }
}
