//! A port's ids, pictures and positions in the model's terms.

use anyhow::{Result, ensure};
use layerbisect_compare::Side;
use layerbisect_dump::{ImageSpan, Tap};
use layerbisect_explain::Port;
use tch::Tensor;

use crate::faults::Faults;
use crate::geometry::Size;
use crate::inputs::{Crop, Position, Request};
use crate::models::Model;
use crate::progress::note;
use crate::run::{Prompt, read_positions};
use crate::tensors::from_array;

pub struct Inputs<'a> {
    pub model: &'a Model,
    pub port: Port<'a>,
    /// What the reference was asked, if its dump says so and kept the pictures.
    request: Option<Request>,
    /// The port's own positions where they are wrong. Otherwise the reference's serve.
    own_positions: Option<Vec<Position>>,
}

impl<'a> Inputs<'a> {
    pub fn new(model: &'a Model, port: Port<'a>) -> Result<Self> {
        let read_own = || read_positions(port.pair.dump(port.side), port.ids.len(), port.decode_ids.len());
        let own_positions = port.has_own_positions.then(|| do_without("the port's positions", read_own())).flatten();
        // A server's answer may follow the request's own ids.
        let gives_the_ids = |request: &Request| {
            Prompt::prepare(model, request, &Faults::default())
                .is_ok_and(|prompt| port.reference_ids.starts_with(&prompt.ids))
        };
        let request = do_without("the reference's request", Request::from_dump(port.pair.dump(Side::Reference)));
        let inputs = Self { model, request: request.filter(gives_the_ids), own_positions, port };
        inputs.check_model()?;
        Ok(inputs)
    }

    fn check_model(&self) -> Result<()> {
        let (text, dump) = (&self.model.text, self.port.pair.dump(Side::Reference));
        let last =
            self.port.pair.taps(Side::Reference).into_iter().rfind(|tap| tap.site.layer().is_some() && !tap.decode);
        let fits = |tap: Tap| {
            let width = self.port.pair.shape(Side::Reference, tap).map(|(_, width)| width as i64);
            tap.site.layer() < Some(text.layers.len()) && width == Some(text.width)
        };
        ensure!(
            last.is_none_or(fits) && self.port.reference_ids.iter().all(|id| (0..text.vocab).contains(id)),
            "{} is not a dump of {}; pass the checkpoint that made it as MODEL",
            dump.path().display(),
            self.model.name
        );
        Ok(())
    }

    /// Whether every id has an embedding, without which no text step can be replayed.
    pub fn has_valid_ids(&self) -> bool {
        !self.port.ids.is_empty()
            && self.port.ids.iter().chain(&self.port.decode_ids).all(|id| (0..self.model.text.vocab).contains(id))
    }

    /// A float tap of one side, on the model's device.
    pub fn tensor(&self, side: Side, tap: impl Into<Tap>) -> Option<Tensor> {
        self.port.pair.floats(side, tap).map(|rows| from_array(&rows.values, self.model.device))
    }

    /// The ids that the reference's request gives with these faults.
    pub fn ids_with(&self, faults: &Faults) -> Option<Vec<i64>> {
        Some(Prompt::prepare(self.model, self.request.as_ref()?, faults).ok()?.ids)
    }

    /// The port's ids with the pictures as these faults cut them, if the two fit together.
    pub fn prompt_with(&self, faults: &Faults) -> Option<Prompt> {
        let prompt = Prompt::prepare(self.model, self.request.as_ref()?, faults).ok()?;
        prompt.with_ids(self.port.ids.clone(), self.model).ok()
    }

    /// The port's ids without the pictures. The reference's manifest may still say where the crops lie.
    pub fn bare_prompt(&self) -> Prompt {
        let manifest =
            self.port.pair.dump(Side::Reference).manifest().filter(|_| self.port.ids == self.port.reference_ids);
        let crop = |span: &ImageSpan| {
            let outputs = Size::new(span.rows as i64, span.columns as i64);
            Crop {
                picture: span.picture,
                cell: None,
                slices: Size::square(1),
                patches: outputs,
                times: Vec::new(),
                outputs,
                start: span.start,
            }
        };
        let spans = manifest.iter().flat_map(|manifest| &manifest.image_spans);
        let mut prompt = Prompt::from_ids(self.port.ids.clone());
        prompt.crops = spans.filter(|span| span.prompt_rows().end <= self.port.ids.len()).map(crop).collect();
        prompt
    }

    pub fn own_positions(&self) -> Option<&[Position]> {
        self.own_positions.as_deref()
    }

    /// What a port with these ids and these faults in its pictures should have as positions.
    pub fn expected_positions(&self, faults: &Faults) -> Option<Vec<Position>> {
        let steps = self.port.decode_ids.len();
        let recorded =
            || read_positions(self.port.pair.dump(Side::Reference), self.port.ids.len(), steps).ok().flatten();
        let computed = || {
            let is_text = self.model.image_rows(&self.port.ids).is_empty();
            let prompt =
                self.prompt_with(faults).or_else(|| is_text.then(|| Prompt::from_ids(self.port.ids.clone())))?;
            Some(prompt.positions(self.model, steps))
        };
        if self.port.ids == self.port.reference_ids && faults.0.is_empty() {
            recorded().or_else(computed)
        } else {
            computed()
        }
    }
}

/// What `compare` could judge still gets its report, with fewer replays.
fn do_without<T>(what: &str, read: Result<Option<T>>) -> Option<T> {
    read.inspect_err(|error| note(format!("the replays do without {what}: {error:#}"))).ok()?
}
