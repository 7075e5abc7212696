//! The rows at which an error sets in, which may be a chunk size or a window.

/// A row this many times its noise is the first that a jump may start at.
const RAISED: f32 = 4.0;

/// The rows at which the errors jump most: three for a few rows, one for good, and the first that is raised.
pub fn jumps(errors: &[f32]) -> Vec<usize> {
    let mut sums = vec![0.0];
    for error in errors {
        let level = if error.is_finite() { error.powi(2).ln_1p() } else { 0.0 };
        sums.push(sums[sums.len() - 1] + level);
    }
    let short = strongest_first(&sums, 2).into_iter().take(3);
    let lasting = strongest_first(&sums, errors.len()).into_iter().take(1);
    short.chain(lasting).chain(errors.iter().position(|&error| error > RAISED)).collect()
}

/// All rows but the first, by how far the `reach` rows from there on lie above those before. `sums` are cumulative.
fn strongest_first(sums: &[f32], reach: usize) -> Vec<usize> {
    let count = sums.len() - 1;
    let mean = |from: usize, to: usize| (sums[to] - sums[from]) / (to - from) as f32;
    let t_statistic = |row: usize| {
        let (from, to) = (row.saturating_sub(reach.max(4)), (row + reach).min(count));
        let weight = ((row - from) * (to - row)) as f32 / (to - from) as f32;
        (mean(row, to) - mean(from, row)) * weight.sqrt()
    };
    let mut rows: Vec<usize> = (1..count).collect();
    rows.sort_by(|&a, &b| t_statistic(b).total_cmp(&t_statistic(a)));
    rows
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_lasting_jump_and_a_short_one_are_found() {
        let mut errors = [vec![1.0; 37], vec![1.6; 63]].concat();
        errors[80..83].fill(3.0);
        let jumps = super::jumps(&errors);
        assert!(jumps.contains(&37) && jumps.contains(&80), "{jumps:?}");
    }
}
