//! The one loop that feeds rows through text layers, for a whole run and for a replay of a few layers alike.

use std::ops::Range;

use anyhow::Result;
use layerbisect_dump::Site;
use tch::Tensor;

use super::{Hooks, Prefill};
use crate::layers::{LayerCache, Taps};
use crate::models::TextModel;
use crate::rounding::Rounding;
use crate::tensors::row_count;

/// Logits are made for as many rows at a time as keep them under this many values.
const LOGIT_VALUES: i64 = 32 << 20;

/// How far past its layers a run goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ending {
    Layers,
    FinalNorm,
    LastLogits,
    AllLogits,
}

pub struct TextRun<'a> {
    model: &'a TextModel,
    hooks: &'a dyn Hooks,
    rounding: Rounding,
    layers: Range<usize>,
    ending: Ending,
    caches: Vec<LayerCache>,
}

impl<'a> TextRun<'a> {
    pub fn new(
        model: &'a TextModel,
        hooks: &'a dyn Hooks,
        rounding: Rounding,
        layers: Range<usize>,
        ending: Ending,
    ) -> Self {
        let caches = layers.clone().map(|_| LayerCache::default()).collect();
        Self { model, hooks, rounding, layers, ending, caches }
    }

    /// Feeds a prompt in calls of at most `chunk` rows, or with 0 in one.
    pub fn prefill(&mut self, prompt: &Prefill, chunk: usize, taps: &mut dyn Taps) -> Result<()> {
        self.feed(prompt, 0..row_count(&prompt.hidden), chunk, taps)
    }

    /// What the layers remember of the rows so far.
    pub fn save(&self) -> Vec<LayerCache> {
        self.caches.iter().map(LayerCache::snapshot).collect()
    }

    pub fn restore(&mut self, saved: &[LayerCache]) {
        let restored = |(layer, saved): (usize, &LayerCache)| self.hooks.restored(layer, saved.snapshot());
        self.caches = self.layers.clone().zip(saved).map(restored).collect();
    }

    /// Feeds the next `part` of a prompt.
    pub fn feed(&mut self, prompt: &Prefill, part: Range<usize>, chunk: usize, taps: &mut dyn Taps) -> Result<()> {
        let rows = row_count(&prompt.hidden);
        let is_cut = |&row: &usize| {
            [part.start, part.end].contains(&row) || row.is_multiple_of(chunk) || self.hooks.starts_chunk(row, rows)
        };
        for cut in (part.start..=part.end).filter(is_cut).collect::<Vec<_>>().windows(2) {
            for (layer, cache) in self.layers.clone().zip(&mut self.caches) {
                self.hooks.before_chunk(cut[0], rows, layer, cache);
            }
            self.call(&prompt.rows(&(cut[0]..cut[1])), cut[1] == rows, taps)?;
        }
        Ok(())
    }

    /// Feeds rows that follow the prompt.
    pub fn extend(&mut self, rows: &Prefill, taps: &mut dyn Taps) -> Result<()> {
        self.call(rows, true, taps)
    }

    fn call(&mut self, rows: &Prefill, is_last: bool, taps: &mut dyn Taps) -> Result<()> {
        let rounding = self.rounding;
        let entering =
            |layer: usize, x: Tensor| match layer.checked_sub(1).and_then(|before| rows.deepstack.get(before)) {
                Some(added) => rounding.value(x + added),
                None => x,
            };
        let mut x = rows.hidden.shallow_clone();
        for (layer, cache) in self.layers.clone().zip(&mut self.caches) {
            x = self.model.layers[layer].forward(&entering(layer, x), &rows.positions[layer], cache, rounding, taps)?;
        }
        if self.ending == Ending::Layers {
            return Ok(());
        }
        let normed = taps.tap(Site::FinalNorm, self.model.head.normalise(&entering(self.layers.end, x), rounding))?;
        match self.ending {
            Ending::AllLogits => self.make_logits(&normed, taps),
            Ending::LastLogits if is_last => self.make_logits(&normed.narrow(0, -1, 1), taps),
            _ => Ok(()),
        }
    }

    pub fn make_logits(&self, normed: &Tensor, taps: &mut dyn Taps) -> Result<()> {
        for block in normed.split((LOGIT_VALUES / self.model.vocab).max(1), 0) {
            _ = taps.tap(Site::Logits, self.model.head.linear.forward(&block, self.rounding))?;
        }
        Ok(())
    }
}
