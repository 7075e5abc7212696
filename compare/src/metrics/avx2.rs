//! The row kernel for AVX2. It is bound by memory, so wider vectors gain nothing.

use std::arch::x86_64::*;

use layerbisect_dump::Dtype;

use super::kernel::{Element, Squares, portable};

const VECTOR: usize = 8;
/// Independent sums, to hide the latency of the multiply-add.
const UNROLL: usize = 4;

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn squares<R: Element, O: Element>(reference: &[u8], ours: &[u8]) -> Squares {
    let mut differences = [_mm256_setzero_ps(); UNROLL];
    let mut references = differences;
    let reference = reference.chunks_exact(UNROLL * VECTOR * R::SIZE);
    let ours = ours.chunks_exact(UNROLL * VECTOR * O::SIZE);
    let rest = portable::<R, O>(reference.remainder(), ours.remainder());
    for (reference, ours) in reference.zip(ours) {
        for part in 0..UNROLL {
            let reference = load::<R>(&reference[part * VECTOR * R::SIZE..]);
            let difference = _mm256_sub_ps(load::<O>(&ours[part * VECTOR * O::SIZE..]), reference);
            differences[part] = _mm256_fmadd_ps(difference, difference, differences[part]);
            references[part] = _mm256_fmadd_ps(reference, reference, references[part]);
        }
    }
    rest + Squares { difference: total(differences), reference: total(references) }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn load<E: Element>(bytes: &[u8]) -> __m256 {
    let start = bytes[..VECTOR * E::SIZE].as_ptr();
    // SAFETY: the slice above holds the eight elements that are read, and these loads need no alignment.
    unsafe {
        match E::DTYPE {
            Dtype::F16 => _mm256_cvtph_ps(_mm_loadu_si128(start.cast())),
            Dtype::Bf16 => {
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(start.cast()))))
            }
            _ => _mm256_loadu_ps(start.cast()),
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn total([a, b, c, d]: [__m256; UNROLL]) -> f64 {
    let mut lanes = [0f32; VECTOR];
    // SAFETY: `lanes` has room for the eight values that are stored.
    unsafe { _mm256_storeu_ps(lanes.as_mut_ptr(), _mm256_add_ps(_mm256_add_ps(a, b), _mm256_add_ps(c, d))) };
    lanes.into_iter().map(f64::from).sum()
}
