//! Whether the error of a step that no hypothesis explains lies in the channels or the rows of one module.

use super::thresholds::{LEFT_BY_A_FITTED_VALUE, LEFT_BY_NO_LOOK_ALIKE, MENDED_ROWS, WRONG_ROW};
use crate::backend::{Gains, NearTie, Pattern};
use crate::hypothesis::Candidates;
use crate::residuals::{Noise, Residual, Residuals, quantile};

/// Gains that were fitted on every other wrong row, and the share of the other rows' squared error that they explain.
/// `None` unless they leave only rounding there, which an origin need not. Numbers that belong to single rows can't be
/// tested on others, so they are fitted and tested on all.
pub fn proved_gains(
    residuals: &Residuals,
    step: usize,
    mistakes: &Candidates,
    pattern: Pattern,
) -> Option<(Gains, f64)> {
    let before = residuals.residual(step, mistakes, Noise::Own).filter(|before| before.surprise.is_none())?;
    // Almost any gains can flip a near-tie, and so seem to explain all of its row.
    let ties = residuals.replays.near_ties(step, mistakes, residuals.precision);
    let is_steady = |row: usize| ties.get(row).is_none_or(|tie| tie.margin >= NearTie::REACH);
    let wrong = before.wrong_rows().into_iter().filter(|&row| before.rows[row].is_finite() && is_steady(row));
    let (fitted, held_out): (Vec<usize>, Vec<usize>) = match pattern {
        Pattern::RowGains => {
            ((0..before.rows.len()).filter(|&row| before.rows[row].is_finite()).collect(), wrong.collect())
        }
        _ if pattern.is_by_row() => (wrong.clone().collect(), wrong.collect()),
        _ => (wrong.clone().step_by(2).collect(), wrong.skip(1).step_by(2).collect()),
    };
    held_out.first()?;
    let acting = residuals.replays.acting_in(step, mistakes);
    let gains = residuals.replays.backend.fit_gains(step, &acting, pattern, &fitted)?;
    let after = residuals.residual_beside(step, &gains.replay, mistakes)?;

    let of_held_out = |residual: &Residual| Vec::from_iter(held_out.iter().map(|&row| residual.rows[row]));
    let energy = |rows: Vec<f32>| rows.into_iter().map(|error| f64::from(error).powi(2)).sum::<f64>();
    let left = energy(of_held_out(&after)) / energy(of_held_out(&before));
    let is_rounding = quantile(&of_held_out(&after), MENDED_ROWS) <= WRONG_ROW.into();
    let most_left = match pattern {
        // These have so many numbers that they take some of any error.
        Pattern::KeyGains | Pattern::Directions => LEFT_BY_NO_LOOK_ALIKE,
        _ => LEFT_BY_A_FITTED_VALUE,
    };
    // Free terms fit any error, and the evidence lies in their directions. They need only be near the true ones.
    ((is_rounding || pattern == Pattern::Origin) && left <= most_left).then_some((gains, 1.0 - left))
}
