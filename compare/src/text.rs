//! Small pieces of wording that findings, renderers and `probe` share. They are no part of the interface.

use std::borrow::Borrow;
use std::collections::BTreeMap;

use layerbisect_dump::{Site, Tap};

/// How the last sentence of `next` begins after a divergence. `probe --explain` leaves that sentence out.
pub const EXPLAIN_COMMAND: &str = "`probe --explain";

/// A relative error: a percentage where that reads well, else in exponent form.
pub fn error(value: f64) -> String {
    match value {
        0.0 => "0".to_owned(),
        _ if !(1e-4..100.0).contains(&value) => format!("{value:.1e}"),
        _ if value < 1e-3 => format!("{:.3}%", value * 100.0),
        _ if value < 1e-2 => format!("{:.2}%", value * 100.0),
        _ if value < 0.1 => format!("{:.1}%", value * 100.0),
        _ => format!("{:.0}%", value * 100.0),
    }
}

/// A share, which reads 100% only when it is whole.
pub(crate) fn share(value: f64) -> String {
    if value > 0.994 && value < 1.0 {
        format!("{:.1}%", (value * 1000.0).floor() / 10.0)
    } else {
        format!("{:.0}%", value * 100.0)
    }
}

pub(crate) fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// What one row of a tap is called.
pub(crate) fn row_word(tap: Tap) -> &'static str {
    if tap.decode { "step" } else { "row" }
}

/// Lists taps briefly: the layers of one kind become `layer.0-29.out`.
pub(crate) fn tap_list(taps: impl IntoIterator<Item = Tap>) -> String {
    let mut groups: Vec<(String, Vec<usize>)> = Vec::new();
    for tap in taps {
        let index = match tap.site {
            Site::VisionLayer(index) | Site::Deepstack(index) | Site::Layer(index, _) => Some(index),
            _ => None,
        };
        let name = index.map_or(tap.to_string(), |index| tap.to_string().replacen(&index.to_string(), "#", 1));
        match groups.iter_mut().find(|(group, _)| *group == name) {
            Some((_, indices)) => indices.extend(index),
            None => groups.push((name, index.into_iter().collect())),
        }
    }
    let names: Vec<_> = groups.iter().map(|(name, indices)| name.replace('#', &ranges(indices))).collect();
    names.join(", ")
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

/// A token as quoted text, or as its id where no manifest has the text.
pub(crate) fn token(id: i64, tokens: &BTreeMap<i64, String>) -> String {
    tokens.get(&id).map_or_else(|| format!("#{id}"), |text| format!("{text:?}"))
}
