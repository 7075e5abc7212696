//! Tells whether two requests computed the same bits, without keeping their taps.

use std::collections::BTreeMap;

use layerbisect_dump::Tap;
use tch::{Kind, Tensor};

use crate::tensors::to_host;

/// For each row of each tap, a checksum of its values' bit patterns. They stay on the device, so taking them
/// never waits.
#[derive(Default)]
pub struct Fingerprints(BTreeMap<Tap, Vec<Tensor>>);

impl Fingerprints {
    pub fn add(&mut self, tap: Tap, rows: &Tensor) {
        let bits = rows.contiguous().view_dtype(Kind::Int);
        // An odd weight for each column, or values that swap places or move by opposite steps would cancel.
        let weights = Tensor::arange_start_step(1, 2 * bits.size().last().unwrap_or(&1), 2, (Kind::Int, bits.device()));
        let sums = (bits * weights).sum_dim_intlist(-1, false, Kind::Int);
        self.0.entry(tap).or_default().push(sums.flatten(0, -1));
    }

    /// In the order that data flows. A request that hit a prefix cache has only the last rows, and only those count.
    pub fn first_difference(&self, other: &Self) -> Option<Tap> {
        let differs = |tap: &Tap| {
            let Some(others) = other.0.get(tap) else { return false };
            let [own, others] = [&self.0[tap], others].map(|parts| to_host::<i64>(&Tensor::cat(parts, 0)));
            own.iter().rev().zip(others.iter().rev()).any(|(own, other)| own != other)
        };
        self.0.keys().copied().find(differs)
    }
}

#[cfg(test)]
mod tests {
    use layerbisect_dump::Site;

    use super::*;

    #[test]
    fn one_bit_in_one_row_is_a_difference() {
        let taken = |value: f32| {
            let mut fingerprints = Fingerprints::default();
            fingerprints.add(Site::Embed.into(), &Tensor::from_slice2(&[[f32::NAN, 2.0]]));
            fingerprints.add(Site::Logits.into(), &Tensor::from_slice2(&[[value, 2.0]]));
            fingerprints.add(Site::FinalNorm.into(), &Tensor::from_slice2(&[[1e9, value], [3.0, 4.0]]));
            fingerprints
        };
        assert_eq!(taken(1.0).first_difference(&taken(1.0)), None);
        assert_eq!(taken(1.0).first_difference(&taken(1_f32.next_up())), Some(Site::FinalNorm.into()));
    }

    #[test]
    fn swapped_values_are_a_difference() {
        let taken = |row: [f32; 2]| {
            let mut fingerprints = Fingerprints::default();
            fingerprints.add(Site::Embed.into(), &Tensor::from_slice2(&[row]));
            fingerprints
        };
        assert_eq!(taken([0.3, 0.7]).first_difference(&taken([0.7, 0.3])), Some(Site::Embed.into()));
    }
}
