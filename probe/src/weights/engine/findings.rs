//! Words what the checks found, one line for all the layers that share a problem.

use std::collections::BTreeMap;

use layerbisect_dump::words;

use super::names::without_layer;

const MOST_LINES: usize = 20;

/// The layers, by the name's pattern and the problem.
#[derive(Default)]
pub struct Findings(BTreeMap<(String, String), Vec<Option<usize>>>);

impl Findings {
    pub fn add(&mut self, name: &str, problem: String) {
        let (pattern, layer) = without_layer(name);
        self.0.entry((pattern, problem)).or_default().push(layer);
    }

    pub fn tensors(&self) -> usize {
        self.0.values().map(Vec::len).sum()
    }

    pub fn lines(&self) -> Vec<String> {
        let lines = self.0.iter().map(|((pattern, problem), layers)| format!("{} {problem}", name(pattern, layers)));
        let rest = (self.0.len() > MOST_LINES).then(|| format!("and {} more findings", self.0.len() - MOST_LINES));
        lines.take(MOST_LINES).chain(rest).collect()
    }
}

/// Such as `blk.3.attn_q.weight`, or `blk.{0-2,5}.attn_q.weight`.
fn name(pattern: &str, layers: &[Option<usize>]) -> String {
    let mut numbers: Vec<usize> = layers.iter().flatten().copied().collect();
    numbers.sort_unstable();
    let ranges = words::ranges(&numbers);
    pattern.replace("{N}", &if numbers.len() == 1 { ranges } else { format!("{{{ranges}}}") })
}
