//! Rows whose error may be a near-tie that the port's rounding flipped, such as another expert. They don't count against it.

use layerbisect_compare::near_ties::{flip_chance, most_flips};

use crate::backend::NearTie;

/// No rounding makes an error of this many times a row's noise, except by a flip.
const FAR_OFF: f32 = 10.0;

/// Fewer rows than this may all have flipped.
const MANY_ROWS: usize = 32;

/// Whether these errors of one layer, in units of their noise, are too many for flips.
pub fn are_too_many(errors: &[f32]) -> bool {
    let far_off = errors.iter().filter(|&&error| error > FAR_OFF).count();
    errors.len() >= MANY_ROWS && 4 * far_off >= 3 * errors.len()
}

/// That rounding flips it.
pub fn chance(tie: &NearTie) -> f64 {
    flip_chance(tie.margin.into())
}

/// Whether a change of the row by this much may hold a flip. Its error is that of all its near-ties together.
pub fn may_have_made(tie: &NearTie, change: f32) -> bool {
    tie.margin < NearTie::REACH && change > tie.flip_error / 2.0
}

/// Raises the `noise` of the rows that a flip can explain to their own error, but not past what that flip would make.
///
/// Only as many rows are excused as may have flipped. A bug that hits all near-ties is still a bug.
pub fn excuse(noise: &mut [f32], errors: &[f32], ties: &[NearTie]) {
    let mut rows: Vec<usize> = (0..ties.len()).filter(|&row| ties[row].margin < NearTie::REACH).collect();
    let expected: f64 = rows.iter().map(|&row| chance(&ties[row])).sum();
    let most = most_flips(expected, expected.sqrt());

    rows.retain(|&row| errors[row] > noise[row]);
    rows.sort_by(|&a, &b| (errors[b] / noise[b]).total_cmp(&(errors[a] / noise[a])));
    for row in rows.into_iter().take(most) {
        noise[row] = errors[row].min(ties[row].flip_error).max(noise[row]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_units_of_noise(errors: &[f32], margins: &[f32]) -> Vec<f32> {
        let ties: Vec<_> = margins.iter().map(|&margin| NearTie { margin, flip_error: 50.0 }).collect();
        let mut noise = vec![1.0; errors.len()];
        excuse(&mut noise, errors, &ties);
        errors.iter().zip(noise).map(|(error, noise)| error / noise).collect()
    }

    #[test]
    fn only_a_near_tie_is_excused_and_only_by_the_size_of_a_flip() {
        assert_eq!(in_units_of_noise(&[40.0, 40.0, 500.0, 0.5], &[0.1, 20.0, 0.1, 0.1]), [1.0, 40.0, 10.0, 0.5]);
    }

    #[test]
    fn more_flips_than_chance_gives_are_not_excused() {
        let left = in_units_of_noise(&[40.0; 100], &[5.0; 100]);
        assert!(left.iter().filter(|&&error| error == 40.0).count() > 90);
    }
}
