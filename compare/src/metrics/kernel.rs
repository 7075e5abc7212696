//! Sums of squares over one row, straight from the stored bytes.

use std::iter::Sum;
use std::ops::Add;

use half::f16;
use layerbisect_dump::Dtype;

/// Elements summed in f32 before the sum moves to f64. Squares never cancel, so this bounds the rounding error.
const BLOCK: usize = 4096;
const LANES: usize = 16;
/// Below this a row's squares may have underflowed in f32.
const LEAST_SAFE_SUM: f64 = 1e-20;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Squares {
    pub difference: f64,
    pub reference: f64,
}

impl Add for Squares {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { difference: self.difference + other.difference, reference: self.reference + other.reference }
    }
}

impl Sum for Squares {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Add::add)
    }
}

/// A stored type that has a fast path.
pub(super) trait Element {
    const DTYPE: Dtype;
    const SIZE: usize;

    fn widen(bytes: &[u8]) -> f32;
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;

impl Element for F32 {
    const DTYPE: Dtype = Dtype::F32;
    const SIZE: usize = 4;

    fn widen(bytes: &[u8]) -> f32 {
        f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }
}

impl Element for F16 {
    const DTYPE: Dtype = Dtype::F16;
    const SIZE: usize = 2;

    fn widen(bytes: &[u8]) -> f32 {
        f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
    }
}

impl Element for Bf16 {
    const DTYPE: Dtype = Dtype::Bf16;
    const SIZE: usize = 2;

    fn widen(bytes: &[u8]) -> f32 {
        f32::from_le_bytes([0, 0, bytes[0], bytes[1]])
    }
}

/// None where [`exact`] has to decide: another stored type, NaN or Inf, or squares outside the range of f32.
pub(super) fn fast(reference_type: Dtype, reference: &[u8], our_type: Dtype, ours: &[u8]) -> Option<Squares> {
    fn against<R: Element>(reference: &[u8], our_type: Dtype, ours: &[u8]) -> Option<Squares> {
        match our_type {
            Dtype::F32 => Some(in_blocks::<R, F32>(reference, ours)),
            Dtype::F16 => Some(in_blocks::<R, F16>(reference, ours)),
            Dtype::Bf16 => Some(in_blocks::<R, Bf16>(reference, ours)),
            _ => None,
        }
    }
    let squares = match reference_type {
        Dtype::F32 => against::<F32>(reference, our_type, ours),
        Dtype::F16 => against::<F16>(reference, our_type, ours),
        Dtype::Bf16 => against::<Bf16>(reference, our_type, ours),
        _ => None,
    };
    squares.filter(|sums| (sums.difference + sums.reference).is_finite() && sums.reference > LEAST_SAFE_SUM)
}

/// In f64 throughout, where no square of an f32 overflows.
pub(super) fn exact(reference: &[f32], ours: &[f32]) -> Squares {
    let squares = reference.iter().zip(ours).map(|(&reference, &ours)| Squares {
        difference: (f64::from(ours) - f64::from(reference)).powi(2),
        reference: f64::from(reference).powi(2),
    });
    squares.sum()
}

fn in_blocks<R: Element, O: Element>(reference: &[u8], ours: &[u8]) -> Squares {
    let blocks = reference.chunks(BLOCK * R::SIZE).zip(ours.chunks(BLOCK * O::SIZE));
    blocks.map(|(reference, ours)| block::<R, O>(reference, ours)).sum()
}

fn block<R: Element, O: Element>(reference: &[u8], ours: &[u8]) -> Squares {
    #[cfg(target_arch = "x86_64")]
    if super::avx2::is_available() {
        // SAFETY: the processor has the features that the function is compiled for.
        return unsafe { super::avx2::squares::<R, O>(reference, ours) };
    }
    portable::<R, O>(reference, ours)
}

/// Independent lanes, which the compiler turns into whatever vector code the target always has.
pub(super) fn portable<R: Element, O: Element>(reference: &[u8], ours: &[u8]) -> Squares {
    let (mut differences, mut references) = ([0f32; LANES], [0f32; LANES]);
    let mut add = |lane: usize, reference: &[u8], ours: &[u8]| {
        let (reference, ours) = (R::widen(&reference[lane * R::SIZE..]), O::widen(&ours[lane * O::SIZE..]));
        differences[lane] += (ours - reference) * (ours - reference);
        references[lane] += reference * reference;
    };
    let (reference, ours) = (reference.chunks_exact(LANES * R::SIZE), ours.chunks_exact(LANES * O::SIZE));
    let (reference_rest, our_rest) = (reference.remainder(), ours.remainder());
    for (reference, ours) in reference.zip(ours) {
        (0..LANES).for_each(|lane| add(lane, reference, ours));
    }
    (0..reference_rest.len() / R::SIZE).for_each(|lane| add(lane, reference_rest, our_rest));
    Squares { difference: differences.iter().sum::<f32>().into(), reference: references.iter().sum::<f32>().into() }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use half::bf16;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encode<E: Element>(values: &[f32]) -> (Vec<u8>, Vec<f32>) {
        let one = |&value: &f32| match E::DTYPE {
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::Bf16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let bytes: Vec<u8> = values.iter().flat_map(one).collect();
        let rounded = bytes.chunks(E::SIZE).map(E::widen).collect();
        (bytes, rounded)
    }

    fn check<R: Element, O: Element>(reference: &[f32], ours: &[f32]) {
        let ((reference_bytes, reference), (our_bytes, ours)) = (encode::<R>(reference), encode::<O>(ours));
        let expected = exact(&reference, &ours);
        let chosen = fast(R::DTYPE, &reference_bytes, O::DTYPE, &our_bytes).unwrap();
        for squares in [chosen, portable::<R, O>(&reference_bytes, &our_bytes)] {
            assert_relative_eq!(squares.difference, expected.difference, max_relative = 1e-4);
            assert_relative_eq!(squares.reference, expected.reference, max_relative = 1e-4);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_kernels_agree_with_f64_beside_an_outlier(
            pairs in prop::collection::vec((-2f32..2.0, -0.01f32..0.01), 1..9000),
            outlier: prop::sample::Index,
        ) {
            let mut reference: Vec<f32> = pairs.iter().map(|pair| pair.0).collect();
            reference[outlier.index(pairs.len())] = 30_000.0;
            let ours: Vec<f32> = reference.iter().zip(&pairs).map(|(value, pair)| value + pair.1).collect();
            check::<F32, F32>(&reference, &ours);
            check::<F32, F16>(&reference, &ours);
            check::<F32, Bf16>(&reference, &ours);
            check::<Bf16, F16>(&reference, &ours);
        }
    }

    #[test]
    fn what_f32_cannot_square_is_left_to_f64() {
        for value in [1e25, 1e-25, f32::NAN, f32::INFINITY] {
            let (bytes, _) = encode::<F32>(&[value; 40]);
            assert_eq!(fast(Dtype::F32, &bytes, Dtype::F32, &bytes), None);
        }
    }
}
