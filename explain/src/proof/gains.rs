//! Whether the error of a step that no hypothesis explains lies in the channels of one matrix.

use super::thresholds::{LEFT_BY_A_FITTED_VALUE, MENDED_ROWS, WRONG_ROW};
use crate::backend::{Gains, NearTie};
use crate::hypothesis::Candidates;
use crate::residuals::{Noise, Residual, Residuals, quantile};

/// Gains that were fitted on every other wrong row, and the share of the other rows' squared error that they explain.
/// `None` unless they leave only rounding there.
pub fn proved_gains(residuals: &Residuals, step: usize, mistakes: &Candidates) -> Option<(Gains, f64)> {
    let before = residuals.residual(step, mistakes, Noise::Own).filter(|before| before.surprise.is_none())?;
    // Almost any gains can flip a near-tie, and so seem to explain all of its row.
    let ties = residuals.replays.near_ties(step, mistakes, residuals.precision);
    let is_steady = |row: usize| ties.get(row).is_none_or(|tie| tie.margin >= NearTie::REACH);
    let wrong =
        (0..before.rows.len()).filter(|&row| (WRONG_ROW..f32::INFINITY).contains(&before.rows[row]) && is_steady(row));
    let (fitted, held_out): (Vec<usize>, Vec<usize>) =
        (wrong.clone().step_by(2).collect(), wrong.skip(1).step_by(2).collect());
    held_out.first()?;
    let gains = residuals.replays.backend.fit_gains(step, &residuals.replays.acting_in(step, mistakes), &fitted)?;
    let after = residuals.residual_beside(step, &gains.replay, mistakes)?;

    let of_held_out = |residual: &Residual| Vec::from_iter(held_out.iter().map(|&row| residual.rows[row]));
    let energy = |rows: Vec<f32>| rows.into_iter().map(|error| f64::from(error).powi(2)).sum::<f64>();
    let left = energy(of_held_out(&after)) / energy(of_held_out(&before));
    let is_rounding = quantile(&of_held_out(&after), MENDED_ROWS) <= WRONG_ROW.into();
    (is_rounding && left <= LEFT_BY_A_FITTED_VALUE).then_some((gains, 1.0 - left))
}
