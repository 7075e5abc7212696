//! Small pieces of wording that findings and renderers share.

use std::collections::BTreeMap;

use layerbisect_dump::Tap;
pub(crate) use layerbisect_dump::words::{ranges, relative_error, some_of};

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
        let index = tap.site.index();
        let name = index.map_or(tap.to_string(), |index| tap.to_string().replacen(&index.to_string(), "#", 1));
        match groups.iter_mut().find(|(group, _)| *group == name) {
            Some((_, indices)) => indices.extend(index),
            None => groups.push((name, index.into_iter().collect())),
        }
    }
    let names: Vec<_> = groups.iter().map(|(name, indices)| name.replace('#', &ranges(indices))).collect();
    names.join(", ")
}

/// A token as quoted text, or as its id where no manifest has the text.
pub(crate) fn token(id: i64, tokens: &BTreeMap<i64, String>) -> String {
    tokens.get(&id).map_or_else(|| format!("#{id}"), |text| format!("{text:?}"))
}
