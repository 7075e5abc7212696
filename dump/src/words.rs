//! Numbers and lists as every layerbisect program words them.

use std::borrow::Borrow;

/// A relative error: a percentage where that reads well, else in exponent form.
pub fn relative_error(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        _ if !(1e-4..100.0).contains(&value) => format!("{value:.1e}"),
        _ if value < 1e-3 => format!("{:.3}%", value * 100.0),
        _ if value < 1e-2 => format!("{:.2}%", value * 100.0),
        _ if value < 0.1 => format!("{:.1}%", value * 100.0),
        _ => format!("{:.0}%", value * 100.0),
    }
}

/// Ascending numbers as `0-2,7`.
pub fn ranges(numbers: &[usize]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// The first few names, and how many more there are.
pub fn some_of(names: &[impl Borrow<str>]) -> String {
    const SHOWN: usize = 8;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
