//! Norms of rows, and summaries of many.

use ndarray::ArrayView1;

/// The norm of `a - b`. This runs for every row of every replay, so it makes no copy, and sums in lanes for vector code.
pub fn distance(a: ArrayView1<f32>, b: ArrayView1<f32>) -> f32 {
    const LANES: usize = 16;
    let (Some(a), Some(b)) = (a.as_slice(), b.as_slice()) else { return norm((&a - &b).view()) };
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            sums[lane] += (a[lane] - b[lane]).powi(2);
        }
    }
    let rest = a_rest.iter().zip(b_rest).map(|(a, b)| (a - b).powi(2));
    sums.into_iter().chain(rest).sum::<f32>().sqrt()
}

pub fn norm(row: ArrayView1<f32>) -> f32 {
    row.dot(&row).sqrt()
}

pub fn is_finite(row: ArrayView1<f32>) -> bool {
    // Without an early exit, this compiles to vector code.
    row.fold(true, |all, value| all & value.is_finite())
}

pub fn mean_square(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>() / values.len().max(1) as f64
}

/// The value with this share of the finite ones below it, or 0 if there are none.
pub fn quantile(values: &[f32], share: f64) -> f64 {
    let mut finite: Vec<f32> = values.iter().copied().filter(|value| value.is_finite()).collect();
    finite.sort_unstable_by(f32::total_cmp);
    finite.get((share * finite.len().saturating_sub(1) as f64).round() as usize).map_or(0.0, |&value| value.into())
}
