//! Explains a wrong `positions` tap by injecting faults until the positions are the port's in every row.

use std::collections::BTreeSet;
use std::ops::Range;

use super::Recognised;
use crate::faults::{self, Edit, Faults, Injection, Setting, Values};
use crate::inputs::Position;
use crate::models::Model;
use crate::run::{Hooks, Prompt};

pub struct Case<'a> {
    pub model: &'a Model,
    pub prompt: &'a Prompt,
    pub expected: &'a [Position],
    pub ours: &'a [Position],
}

impl Case<'_> {
    /// One fault or two. Decode steps are judged only if the prompt is right, since ports go on from a wrong one freely.
    pub fn explain(&self) -> Vec<Recognised> {
        let prompt = 0..self.prompt.ids.len();
        let is_right = self.first_wrong(&Faults::default(), &prompt).is_none();
        let rows = if is_right { 0..self.ours.len() } else { prompt };
        let singles: Vec<Faults> = self.guesses(&Faults::default(), &rows);
        let pairs = singles.iter().flat_map(|first| self.guesses(first, &rows));
        let exact = singles.iter().cloned().chain(pairs).find(|faults| self.first_wrong(faults, &rows).is_none());
        let wrong = rows.clone().filter(|&row| self.expected[row] != self.ours[row]).count();
        let evidence = format!(
            "Doing the same gives the port's positions in all {} rows, {wrong} of which are wrong.",
            rows.len()
        );
        let injections = exact.into_iter().flat_map(|faults| faults.0);
        injections.map(|injection| Recognised { injection, evidence: evidence.clone() }).collect()
    }

    fn replay(&self, faults: &Faults) -> Vec<Position> {
        faults.positions(self.expected, None, self.prompt.ids.len(), &self.prompt.crops)
    }

    /// The first row that the faults leave wrong, and by how much on the t plane.
    fn first_wrong(&self, faults: &Faults, rows: &Range<usize>) -> Option<(usize, i64)> {
        let replayed = self.replay(faults);
        rows.clone().find(|&row| replayed[row] != self.ours[row]).map(|row| (row, self.ours[row][0] - replayed[row][0]))
    }

    /// `base` with one more fault. The first wrong row suggests the value: it is a chunk size, or holds the offset.
    /// So does a row at position 0, where the first chunk is wrong as well.
    fn guesses(&self, base: &Faults, rows: &Range<usize>) -> Vec<Faults> {
        let Some((row, offset)) = self.first_wrong(base, rows) else { return Vec::new() };
        let restart = (1..self.ours.len()).find(|&row| self.ours[row] == [0; 3]);
        let is_new = |id| base.0.iter().all(|had| had.fault.id != id);
        let candidates = faults::all().filter(|fault| {
            matches!(fault.edit, Edit::Positions(_)) && fault.applies_to(self.model) && is_new(fault.id)
        });
        let mut guesses = Vec::new();
        for fault in candidates {
            let numbers: BTreeSet<i64> = match fault.values {
                Values::Chunk => {
                    [row].into_iter().chain(restart).filter(|&row| row > 0).map(|row| row as i64).collect()
                }
                Values::Offset(_) => (offset != 0).then_some(offset).into_iter().collect(),
                _ => [0].into(),
            };
            let forms: &[&str] = if fault.forms.is_empty() { &[""] } else { fault.forms };
            for number in numbers {
                for &form in forms {
                    let setting = Setting { number: number as f64, form, ..Setting::default() };
                    guesses.push(base.with(Injection { fault, setting, layers: None }));
                }
            }
        }
        guesses
    }
}
