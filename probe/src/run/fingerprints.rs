//! Tells whether two requests computed the same bits, without keeping their taps.

use std::collections::BTreeMap;

use layerbisect_dump::Tap;
use tch::{Kind, Tensor};

use crate::tensors::to_host;

/// For each row of each tap, a 64-bit hash of its values' bit patterns. They stay on the device, so taking them
/// never waits.
#[derive(Default)]
pub struct Fingerprints(BTreeMap<Tap, Vec<Tensor>>);

impl Fingerprints {
    pub fn add(&mut self, tap: Tap, rows: &Tensor) {
        self.0.entry(tap).or_default().push(row_hashes(rows).flatten(0, -1));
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

/// The sum of a hash of each value and its column. Any sum that is linear in the bits lets some changes cancel, such as
/// two flipped signs, so each value goes through SplitMix64's finaliser first. The products wrap.
fn row_hashes(rows: &Tensor) -> Tensor {
    const COLUMN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    const ROUNDS: [(i64, u64); 3] = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1)];
    let mut hashes = rows.contiguous().view_dtype(Kind::Int).to_kind(Kind::Int64);
    let columns = Tensor::arange(*hashes.size().last().unwrap_or(&1), (Kind::Int64, hashes.device()));
    hashes += columns * COLUMN_STEP.cast_signed();
    for (shift, factor) in ROUNDS {
        _ = hashes.bitwise_xor_tensor_(&hashes.bitwise_right_shift_tensor_scalar(shift));
        hashes *= factor.cast_signed();
    }
    hashes.sum_dim_intlist(-1, false, Kind::Int64)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
    fn no_two_changes_in_a_row_cancel() {
        let row = [0.3_f32, -0.7, 1.5, 0.9, 2.0, 0.0].map(f32::to_bits);
        let mut rows = BTreeSet::from([row]);
        let mut add = |change: &dyn Fn(&mut [u32; 6])| {
            let mut changed = row;
            change(&mut changed);
            rows.insert(changed);
        };
        for (a, b) in (0..row.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            add(&|row| row.swap(a, b));
            // Bit 31 is the sign, and a step of 2^23 doubles or halves a value.
            for (bit_a, bit_b) in (0..32).flat_map(|bit| (0..32).map(move |other| (1 << bit, 1 << other))) {
                add(&|row| (row[a], row[b]) = (row[a] ^ bit_a, row[b] ^ bit_b));
                add(&|row| (row[a], row[b]) = (row[a].wrapping_add(bit_a), row[b].wrapping_sub(bit_b)));
            }
        }
        let values: Vec<[f32; 6]> = rows.iter().map(|row| row.map(f32::from_bits)).collect();
        let hashes: BTreeSet<i64> = to_host(&row_hashes(&Tensor::from_slice2(&values))).into_iter().collect();
        assert_eq!(hashes.len(), rows.len());
    }
}
