//! The error of each row's best logits, where a side kept only those.
//!
//! Log-probabilities are logits less one number for each row, so a row's error is taken about the offset that fits best.

use layerbisect_dump::Tap;
use rayon::prelude::*;

use super::next_tokens::{Candidates, Logits};
use crate::align::Aligned;
use crate::metrics::RowErrors;

/// The errors of the rows below `end` that both sides have, in logits. None if there is no such row.
pub(super) fn errors(reference: &Aligned, ours: &Aligned, tap: Tap, end: usize) -> Option<RowErrors> {
    let [expected, found] = [reference, ours].map(|side| Logits::of(side, tap.decode));
    // Whole logits on both sides are compared whole.
    let rows = found.listed_rows().or(expected.listed_rows().filter(|_| !reference.views.contains_key(&tap)))?;
    let compared: Vec<_> = (0..rows.min(end)).into_par_iter().map(|row| Row::of(&expected, &found, row)).collect();
    let absolute: Vec<f32> = compared.iter().map(|row| row.as_ref().map_or(f32::NAN, Row::error)).collect();
    let unwritten = (0..compared.len()).filter(|&row| compared[row].as_ref().is_some_and(Row::is_unwritten)).collect();
    let errors = RowErrors { relative: Vec::new(), absolute, unwritten, unrelated: Vec::new() };
    errors.absolute.iter().any(|error| !error.is_nan()).then_some(errors)
}

struct Row {
    expected: Known,
    found: Known,
}

/// Some of a row's logits.
struct Known {
    logits: Candidates,
    /// What no other token's exceeds.
    ceiling: f64,
}

impl Row {
    fn of(expected: &Logits, found: &Logits, row: usize) -> Option<Self> {
        let [expected_best, found_best] = [expected, found].map(|side| side.listed(row).map(Known::best));
        let tokens = &found_best.as_ref().or(expected_best.as_ref())?.logits;
        let [expected_whole, found_whole] = [expected, found].map(|side| side.looked_up(row, tokens).map(Known::some));
        let row = Self { expected: expected_whole.or(expected_best)?, found: found_best.or(found_whole)? };
        let is_sound = row.expected.logits.iter().all(|(_, logit)| logit.is_finite());
        (is_sound && row.found.logits.len() > 1).then_some(row)
    }

    fn is_unwritten(&self) -> bool {
        self.found.logits.iter().all(|&(_, logit)| logit == 0.0)
            && self.expected.logits.iter().any(|&(_, logit)| logit != 0.0)
    }

    /// The standard deviation of the tokens' errors. A token that only one side lists has the least error that it can.
    fn error(&self) -> f32 {
        const ROUNDS: usize = 32;
        let Self { expected, found } = self;
        if found.logits.iter().any(|(_, logit)| !logit.is_finite()) {
            return f32::INFINITY;
        }
        let of_found = found.logits.iter().map(|&(id, logit)| match expected.logit(id) {
            Some(expected) => (logit - expected, logit - expected),
            None => (logit - expected.ceiling, f64::INFINITY),
        });
        let missed = expected.logits.iter().filter(|&&(id, _)| found.logit(id).is_none());
        let ranges: Vec<_> =
            of_found.chain(missed.map(|(_, logit)| (f64::NEG_INFINITY, found.ceiling - logit))).collect();

        let misses = |offset: f64| ranges.iter().map(move |&(low, high)| offset.clamp(low, high) - offset);
        let mut offset = expected.logits.first().map_or(0.0, |expected| found.logits[0].1 - expected.1);
        for _ in 0..ROUNDS {
            offset += misses(offset).sum::<f64>() / ranges.len() as f64;
        }
        let telling = misses(offset).zip(&ranges).filter(|&(miss, (low, high))| low == high || miss != 0.0).count();
        let squares: f64 = misses(offset).map(|miss| miss * miss).sum();
        ((squares / (telling.max(2) - 1) as f64).sqrt() as f32).min(f32::MAX)
    }
}

impl Known {
    /// A server fills a short list with negative ids or minus infinity, and may give probabilities.
    fn best(mut logits: Candidates) -> Self {
        logits.retain(|&(id, logit)| id >= 0 && logit != f64::NEG_INFINITY);
        let values = || logits.iter().map(|&(_, value)| value);
        if values().all(|value| value >= 0.0) && (f64::MIN_POSITIVE..1.01).contains(&values().sum()) {
            logits = logits.iter().filter(|(_, chance)| *chance > 0.0).map(|&(id, chance)| (id, chance.ln())).collect();
        }
        Self { ceiling: logits.iter().map(|&(_, logit)| logit).fold(f64::INFINITY, f64::min), logits }
    }

    fn some(logits: Candidates) -> Self {
        Self { logits, ceiling: f64::INFINITY }
    }

    fn logit(&self, token: i64) -> Option<f64> {
        self.logits.iter().find(|&&(id, _)| id == token).map(|&(_, logit)| logit)
    }
}
