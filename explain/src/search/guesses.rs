//! The values, forms and layers with which a hypothesis is tried first.

use std::collections::BTreeSet;

use crate::hypothesis::{Candidate, Offset, Parameter, RowCount, Scale, Scoped, Setting};
use crate::proof::thresholds::LEAST_FACTOR;

/// The factors on the healthy value that are tried, upwards and downwards.
const FACTORS: [f64; 6] = [1.25, 2.0, 5.0, 25.0, 400.0, 1e5];

const SMALL_OFFSETS: [i64; 6] = [1, 2, 3, 5, 8, 16];

/// What the residual suggests.
#[derive(Default)]
pub struct Hints {
    /// How many rows the step sees.
    pub context: usize,
    /// Rows at which the error jumps.
    pub jumps: Vec<usize>,
    /// A row that is surely wrong. A mistake that spares all rows up to this one is not worth a replay.
    pub wrong_row: Option<usize>,
    /// Whether to try every whole number, the usual scales, and each layer alone.
    pub is_thorough: bool,
}

impl Hints {
    pub fn guesses(&self, scoped: &Scoped) -> Vec<Candidate> {
        let Scoped { hypothesis, layers } = scoped;
        let forms = if hypothesis.traits.has_distinct_forms { hypothesis.forms.len().max(1) } else { 1 };
        let mut guesses = Vec::new();
        for value in self.values(&hypothesis.parameter) {
            for form in 0..forms {
                let setting = Setting { form, ..value };
                let everywhere = Candidate::new(hypothesis.clone(), setting, layers.clone());
                let alone = self.single_layers(&everywhere);
                guesses.push(everywhere);
                guesses.extend(alone);
            }
        }
        guesses
    }

    fn values(&self, parameter: &Parameter) -> Vec<Setting> {
        let numbers = match parameter {
            Parameter::None => return vec![Setting::default()],
            Parameter::Fitted => return Vec::new(),
            Parameter::Choice(names) => {
                return (0..names.len()).map(|choice| Setting { choice, ..Setting::default() }).collect();
            }
            Parameter::Scale(scale) => self.scales(scale),
            Parameter::Rows(count) => self.row_counts(*count),
            Parameter::Offset(offset) => self.offsets(*offset),
        };
        numbers.into_iter().map(|number| Setting { number, ..Setting::default() }).collect()
    }

    fn single_layers(&self, guess: &Candidate) -> Vec<Candidate> {
        let has_likely_value = match guess.parameter() {
            Parameter::None | Parameter::Choice(_) => true,
            Parameter::Scale(scale) => scale.usual.contains(&guess.setting.number),
            Parameter::Rows(_) | Parameter::Offset(_) | Parameter::Fitted => false,
        };
        let layers = guess.layers.iter().filter(|layers| self.is_thorough && has_likely_value && layers.len() > 1);
        layers.flatten().map(|&layer| guess.in_layers(Some([layer].into()))).collect()
    }

    fn scales(&self, scale: &Scale) -> Vec<f64> {
        let centre = scale.centre();
        let mut values: Vec<f64> = FACTORS.into_iter().flat_map(|factor| [centre * factor, centre / factor]).collect();
        values.push(centre);
        if self.is_thorough {
            values.extend(&scale.usual);
        }
        values.retain(|&value| is_allowed(scale, value));
        values
    }

    fn row_counts(&self, count: RowCount) -> Vec<f64> {
        let usual = (3..16).map(|power| 1 << power).chain(self.jumps.iter().copied());
        let counts: BTreeSet<usize> = if self.is_thorough { (1..self.context).collect() } else { usual.collect() };
        let end = self.wrong_row.filter(|_| count.spares_earlier_rows).map_or(self.context, |row| row + 1);
        counts.into_iter().filter(|count| (1..end).contains(count)).map(|count| count as f64).collect()
    }

    fn offsets(&self, offset: Offset) -> Vec<f64> {
        if self.wrong_row.is_some_and(|row| row < offset.from_row) {
            return Vec::new();
        }
        let sizes: Vec<i64> = if self.is_thorough { (1..=offset.largest).collect() } else { SMALL_OFFSETS.into() };
        let offsets: BTreeSet<i64> = sizes.into_iter().flat_map(|size| [size, -size]).chain(offset.likely).collect();
        offsets.into_iter().filter(|&offset| offset != 0).map(|offset| offset as f64).collect()
    }
}

pub fn is_allowed(scale: &Scale, value: f64) -> bool {
    let is_healthy = scale.healthy.is_some_and(|healthy| (value / healthy).ln().abs() < LEAST_FACTOR.ln());
    (scale.range[0]..=scale.range[1]).contains(&value) && !is_healthy
}
