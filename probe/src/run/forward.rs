//! One whole forward: tower, prefill and decode.

use anyhow::{Context, Result};
use layerbisect_dump::{Part, Site};
use tch::{Kind, Tensor};

use super::prefix_cache::{Key, Prefix};
use super::timing::Stopwatch;
use super::{Ending, Feed, Hooks, Prefill, PrefixCache, Recorder, Sequence, TextRun, Timing};
use crate::inputs::Position;
use crate::layers::Taps;
use crate::models::{Features, Model};
use crate::progress;
use crate::rounding::Rounding;

pub struct Forward<'a> {
    pub model: &'a Model,
    pub hooks: &'a dyn Hooks,
    pub rounding: Rounding,
    pub chunk: usize,
    /// The least that the caller needs of the text model, whatever is dumped.
    pub ending: Option<Ending>,
}

#[derive(Default)]
pub struct Outcome {
    /// The choice at each prompt row, or only at the last if no more were needed.
    pub choices: Vec<i64>,
    /// The tokens that the decode steps fed.
    pub decoded: Vec<i64>,
    /// How many prompt rows came from a prefix cache.
    pub cached_rows: usize,
    pub timing: Timing,
}

/// One request on its way through the model.
struct Pass<'a, 'r> {
    forward: &'a Forward<'a>,
    feed: &'a Feed,
    /// Of the prompt and the decode steps, as their taps have them.
    positions: &'a [Position],
    sequence: Sequence<'a>,
    recorder: &'a mut Recorder<'r>,
    stopwatch: Stopwatch,
    outcome: Outcome,
}

impl Forward<'_> {
    /// Stops after the last stage that is wanted.
    pub fn run(&self, feed: &Feed, cache: Option<&mut PrefixCache>, recorder: &mut Recorder) -> Result<Outcome> {
        let (stopwatch, rows) = (Stopwatch::start(self.model.device), feed.prompt.ids.len());
        let positions = &self.hooks.positions(&feed.positions, None, rows, &feed.prompt.crops);
        let (sequence, ending) =
            (Sequence::new(self.model, self.hooks, &feed.prompt, positions), self.ending_for(recorder));
        let mut pass =
            Pass { forward: self, feed, positions, sequence, recorder, stopwatch, outcome: Outcome::default() };
        let Some(ending) = ending else {
            pass.prompt_rows(pass.recorder.wants(Site::Embed))?;
            return Ok(pass.outcome);
        };

        let mut text = self.model.text.clone();
        text.fit_length(&positions[..rows]);
        let mut run = TextRun::new(&text, self.hooks, self.rounding, 0..text.layers.len(), ending);
        match cache {
            Some(cache) => pass.prefill_through(cache, &mut run)?,
            None => run.prefill(&pass.prompt_rows(true)?, self.chunk, pass.recorder)?,
        }
        (pass.outcome.choices, pass.outcome.timing.prefill) = (pass.recorder.choices.clone(), pass.stopwatch.lap());
        if feed.steps() > 0 {
            pass.outcome.decoded = pass.decode(&mut run)?;
            pass.outcome.timing.decode = pass.stopwatch.lap();
        }
        pass.recorder.progress.finish_and_clear();
        Ok(pass.outcome)
    }

    fn ending_for(&self, recorder: &Recorder) -> Option<Ending> {
        let parts = |layer| [Part::Attn, Part::Mlp, Part::Out].map(|part| Site::Layer(layer, part));
        let for_taps = if recorder.wants(Site::Argmax) || recorder.wants(Site::Logits) {
            Some(Ending::AllLogits)
        } else if recorder.wants(Site::FinalNorm) {
            Some(Ending::FinalNorm)
        } else {
            (0..self.model.text.layers.len()).flat_map(parts).any(|site| recorder.wants(site)).then_some(Ending::Layers)
        };
        for_taps.max(self.ending)
    }
}

impl Pass<'_, '_> {
    /// Everything before the text layers. Without `with_tower`, the tower runs only for its own taps.
    fn prompt_rows(&mut self, with_tower: bool) -> Result<Prefill> {
        let (Forward { model, rounding, .. }, ids) = (self.forward, &self.feed.prompt.ids);
        self.recorder.ids(Site::Ids, ids)?;
        self.recorder.positions(&self.positions[..ids.len()])?;
        let features = self.image_features(with_tower)?;
        let embedded = self.sequence.embed(ids, features.as_ref().map(|rows| &rows.pooled), *rounding);
        let embedded = self.recorder.tap(Site::Embed, embedded)?;
        self.recorder.progress = progress::bar("prefill", model.text.layers.len() * ids.len());
        Ok(self.sequence.prefill(embedded, 0, features.as_ref().map_or(&[], |rows| &rows.deepstack)))
    }

    fn image_features(&mut self, needed: bool) -> Result<Option<Features>> {
        let (&Forward { model, hooks, rounding, .. }, prompt) = (self.forward, &self.feed.prompt);
        let (recorder, timing) = (&mut *self.recorder, &mut self.outcome.timing);
        timing.preprocess += self.stopwatch.lap();
        if let Some(given) = &self.feed.features {
            let mut pass = |site, rows: &Tensor| recorder.tap(site, rows.shallow_clone());
            let pooled = pass(Site::Pooled, &given.pooled)?;
            let deepstack = given.deepstack.iter().enumerate().map(|(set, rows)| pass(Site::Deepstack(set), rows));
            return Ok(Some(Features { pooled, deepstack: deepstack.collect::<Result<_>>()? }));
        }
        let Some(tower) = model.vision.as_ref().map(|vision| &vision.tower).filter(|_| !prompt.crops.is_empty()) else {
            _ = recorder.tap(Site::Pooled, Tensor::zeros([0, model.text.width], (Kind::Float, model.device)))?;
            return Ok(None);
        };
        let inner = (0..tower.blocks.len()).flat_map(|index| [Site::VisionLayer(index), Site::Deepstack(index)]);
        let runs = needed || inner.chain([Site::VisionEmbed, Site::Pooled]).any(|site| recorder.wants(site));
        if !runs && !recorder.wants(Site::Pixels) {
            return Ok(None);
        }
        let pixels = prompt.pixels(model, hooks).context("the prompt has crops but no picture")?;
        recorder.pixels(&pixels)?;
        timing.preprocess += self.stopwatch.lap();
        recorder.progress = progress::bar("tower", tower.blocks.len());
        let features = runs.then(|| tower.forward(&pixels, &prompt.crops, rounding, recorder)).transpose();
        timing.tower = self.stopwatch.lap();
        features
    }

    /// A miss is cut where a hit resumes, so that both run the same kernels on the last row and agree to the bit.
    fn prefill_through(&mut self, cache: &mut PrefixCache, run: &mut TextRun) -> Result<()> {
        let (&Forward { hooks, chunk, .. }, prompt) = (self.forward, &self.feed.prompt);
        let (rows, pictures) = (prompt.ids.len(), hooks.cache_key(prompt.digest_of_pictures()));
        let key = Key { ids: prompt.ids.clone(), positions: self.positions[..rows].to_vec(), pictures };
        let prefix = match cache.take().filter(|prefix| prefix.key == key) {
            Some(prefix) => {
                (self.outcome.cached_rows, self.outcome.timing.preprocess) = (rows - 1, self.stopwatch.lap());
                self.recorder.choices.clone_from(&prefix.choices);
                run.restore(&prefix.layers);
                prefix
            }
            None => {
                // No later request computes these rows, so the dump needs them now.
                let is_dumped = std::mem::replace(&mut self.recorder.is_dumped, true);
                let prompt = self.prompt_rows(true)?;
                run.feed(&prompt, 0..rows - 1, chunk, self.recorder)?;
                self.recorder.is_dumped = is_dumped;
                Prefix { key, prompt, layers: run.save(), choices: self.recorder.choices.clone() }
            }
        };
        run.feed(&cache.insert(prefix).prompt, rows - 1..rows, chunk, self.recorder)
    }

    fn decode(&mut self, run: &mut TextRun) -> Result<Vec<i64>> {
        let Self { forward, feed, positions, sequence, recorder, .. } = self;
        let (rows, layers) = (feed.prompt.ids.len(), forward.model.text.layers.len());
        (recorder.decoding, recorder.progress) = (true, progress::bar("decode", layers * feed.steps()));
        recorder.positions(&positions[rows..])?;
        let step = |step: usize| {
            let token = *feed.decode_ids.get(step).or(recorder.choices.last()).context("the prompt gave no logits")?;
            recorder.ids(Site::Ids, &[token])?;
            let embedded = recorder.tap(Site::Embed, sequence.embed(&[token], None, forward.rounding))?;
            run.extend(&sequence.prefill(embedded, rows + step, &[]), &mut **recorder)?;
            Ok(token)
        };
        (0..feed.steps()).map(step).collect()
    }
}
