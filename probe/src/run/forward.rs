//! One whole forward: tower, prefill and decode.

use anyhow::{Context, Result};
use layerbisect_dump::{Part, Site};
use tch::{Kind, Tensor};

use super::{Ending, Feed, Recorder, Sequence, TextRun};
use crate::faults::Faults;
use crate::layers::Taps;
use crate::models::{Features, Model};
use crate::progress;
use crate::rounding::Rounding;

pub struct Forward<'a> {
    /// With the faults' edits already made.
    pub model: &'a Model,
    pub faults: &'a Faults,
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
    /// The number of values in `pooled`, if the run got that far.
    pub row_values: usize,
}

impl Forward<'_> {
    /// Stops as soon as nothing later is wanted.
    pub fn run(&self, feed: &Feed, recorder: &mut Recorder) -> Result<Outcome> {
        let (prompt, rows) = (&feed.prompt, feed.prompt.ids.len());
        let positions = self.faults.positions(&feed.positions, None, rows, &prompt.crops);
        recorder.ids(Site::Ids, &prompt.ids)?;
        recorder.positions(&positions[..rows])?;

        let ending = self.ending_for(recorder);
        let features = self.image_features(feed, ending.is_some() || recorder.wants(Site::Embed), recorder)?;
        let mut outcome =
            Outcome { row_values: features.as_ref().map_or(0, |rows| rows.pooled.numel()), ..Outcome::default() };
        let sequence = Sequence::new(self.model, self.faults, prompt, &positions);
        let embedded = sequence.embed(&prompt.ids, features.as_ref().map(|rows| &rows.pooled), self.rounding);
        let embedded = recorder.tap(Site::Embed, embedded)?;
        let Some(ending) = ending else { return Ok(outcome) };

        let mut text = self.model.text.clone();
        text.fit_length(&positions[..rows]);
        let layers = text.layers.len();
        let mut run = TextRun::new(&text, self.faults, self.rounding, 0..layers, ending);
        recorder.progress = progress::bar("prefill", layers * rows);
        run.prefill(
            &sequence.prefill(embedded, 0, features.as_ref().map_or(&[], |rows| &rows.deepstack)),
            self.chunk,
            recorder,
        )?;
        outcome.choices = recorder.choices.clone();

        if feed.steps() > 0 {
            (recorder.decoding, recorder.progress) = (true, progress::bar("decode", layers * feed.steps()));
            recorder.positions(&positions[rows..])?;
            outcome.decoded = self.decode(feed, &sequence, &mut run, recorder)?;
        }
        recorder.progress.finish_and_clear();
        Ok(outcome)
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

    fn image_features(&self, feed: &Feed, needed: bool, recorder: &mut Recorder) -> Result<Option<Features>> {
        if let Some(given) = &feed.features {
            let mut pass = |site, rows: &Tensor| recorder.tap(site, rows.shallow_clone());
            let pooled = pass(Site::Pooled, &given.pooled)?;
            let deepstack = given.deepstack.iter().enumerate().map(|(set, rows)| pass(Site::Deepstack(set), rows));
            return Ok(Some(Features { pooled, deepstack: deepstack.collect::<Result<_>>()? }));
        }
        let Some(tower) =
            self.model.vision.as_ref().map(|vision| &vision.tower).filter(|_| !feed.prompt.crops.is_empty())
        else {
            _ = recorder
                .tap(Site::Pooled, Tensor::zeros([0, self.model.text.width], (Kind::Float, self.model.device)))?;
            return Ok(None);
        };
        let mut sites = (0..tower.blocks.len()).flat_map(|index| [Site::VisionLayer(index), Site::Deepstack(index)]);
        let runs = needed
            || recorder.wants(Site::VisionEmbed)
            || recorder.wants(Site::Pooled)
            || sites.any(|site| recorder.wants(site));
        if !runs && !recorder.wants(Site::Pixels) {
            return Ok(None);
        }
        let pixels = feed.prompt.pixels(self.model, self.faults).context("the prompt has crops but no picture")?;
        recorder.pixels(&pixels)?;
        recorder.progress = progress::bar("tower", tower.blocks.len());
        runs.then(|| tower.forward(&pixels, &feed.prompt.crops, self.rounding, recorder)).transpose()
    }

    fn decode(&self, feed: &Feed, sequence: &Sequence, run: &mut TextRun, recorder: &mut Recorder) -> Result<Vec<i64>> {
        let step = |step: usize| {
            let token = *feed.decode_ids.get(step).or(recorder.choices.last()).context("the prompt gave no logits")?;
            recorder.ids(Site::Ids, &[token])?;
            let embedded = recorder.tap(Site::Embed, sequence.embed(&[token], None, self.rounding))?;
            run.extend(&sequence.prefill(embedded, feed.prompt.ids.len() + step, &[]), recorder)?;
            Ok(token)
        };
        (0..feed.steps()).map(step).collect()
    }
}
