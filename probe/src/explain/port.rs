//! A dump as the replays need it. Of the port, only its tensors are read, never its manifest.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Pair, Report, Side, Status};
use layerbisect_dump::{ImageSpan, Site, Tap};
use tch::Tensor;

use crate::faults::Faults;
use crate::geometry::Size;
use crate::inputs::{Crop, Position, Request};
use crate::models::Model;
use crate::progress::note;
use crate::run::{Prompt, read_positions};
use crate::tensors::from_array;

pub struct Port<'a> {
    pub model: &'a Model,
    pair: &'a Pair,
    side: Side,
    taps: Vec<Tap>,
    /// What the reference was asked, if its dump says so and kept the pictures.
    request: Option<Request>,
    pub reference_ids: Vec<i64>,
    pub ids: Vec<i64>,
    pub decode_ids: Vec<i64>,
    /// The port's own positions where they are wrong. Otherwise the reference's serve.
    own_positions: Option<Vec<Position>>,
}

impl<'a> Port<'a> {
    pub fn new(model: &'a Model, pair: &'a Pair, side: Side, report: &Report) -> Result<Self> {
        let whole_ids = |side, decode| {
            pair.ids(side, Site::Ids.tap(decode)).filter(|ids| ids.present.start == 0).map(|ids| ids.values)
        };
        let reference_ids = whole_ids(Side::Reference, false).or_else(|| whole_ids(Side::Ours, false));
        let reference_ids = reference_ids.context("--explain needs `ids` in at least one of the dumps")?;
        let ids = whole_ids(side, false).unwrap_or_else(|| reference_ids.clone());
        let decode_ids = whole_ids(side, true).unwrap_or_else(|| {
            let shared_steps = report.parting.map_or(usize::MAX, |parting| parting.step);
            whole_ids(Side::Reference, true).into_iter().flatten().take(shared_steps).collect()
        });

        let is_wrong =
            |decode| report.tap_report(Site::Positions.tap(decode)).is_some_and(|tap| tap.status == Status::Diverged);
        let own_positions = match side == Side::Ours && (is_wrong(false) || is_wrong(true) || ids != reference_ids) {
            true => do_without("the port's positions", read_positions(pair.dump(side), ids.len(), decode_ids.len())),
            false => None,
        };
        let request =
            do_without("the reference's request", Request::from_dump(pair.dump(Side::Reference))).filter(|request| {
                Prompt::prepare(model, request, &Faults::default()).is_ok_and(|prompt| prompt.ids == reference_ids)
            });
        let port =
            Self { model, pair, side, taps: pair.taps(side), request, reference_ids, ids, decode_ids, own_positions };
        port.check_model()?;
        Ok(port)
    }

    fn check_model(&self) -> Result<()> {
        let (text, dump) = (&self.model.text, self.pair.dump(Side::Reference));
        let last = self.pair.taps(Side::Reference).into_iter().rfind(|tap| tap.site.layer().is_some() && !tap.decode);
        let fits = |tap: Tap| {
            let width = self.pair.floats(Side::Reference, tap).map(|rows| rows.values.ncols() as i64);
            tap.site.layer() < Some(text.layers.len()) && width == Some(text.width)
        };
        ensure!(
            last.is_none_or(fits) && self.reference_ids.iter().all(|id| (0..text.vocab).contains(id)),
            "{} is not a dump of {}; pass the checkpoint that made it as MODEL",
            dump.path().display(),
            self.model.name
        );
        Ok(())
    }

    /// Whether every id has an embedding, without which no text step can be replayed.
    pub fn has_valid_ids(&self) -> bool {
        !self.ids.is_empty()
            && self.ids.iter().chain(&self.decode_ids).all(|id| (0..self.model.text.vocab).contains(id))
    }

    pub fn taps(&self) -> &[Tap] {
        &self.taps
    }

    pub fn has(&self, tap: impl Into<Tap>) -> bool {
        self.taps.contains(&tap.into())
    }

    /// A float tap's rows, and which rows they are.
    pub fn floats(&self, tap: impl Into<Tap>) -> Option<(Tensor, Range<usize>)> {
        self.pair.floats(self.side, tap).map(|rows| (from_array(&rows.values, self.model.device), rows.present))
    }

    pub fn reference_floats(&self, site: Site) -> Option<Tensor> {
        self.pair.floats(Side::Reference, site).map(|rows| from_array(&rows.values, self.model.device))
    }

    pub fn choices(&self, decode: bool) -> Option<(Vec<i64>, Range<usize>)> {
        self.pair.ids(self.side, Site::Argmax.tap(decode)).map(|rows| (rows.values, rows.present))
    }

    pub fn reference_choices(&self, decode: bool) -> Option<Vec<i64>> {
        self.pair.ids(Side::Reference, Site::Argmax.tap(decode)).map(|rows| rows.values)
    }

    /// The ids that the reference's request gives with these faults.
    pub fn ids_with(&self, faults: &Faults) -> Option<Vec<i64>> {
        Some(Prompt::prepare(self.model, self.request.as_ref()?, faults).ok()?.ids)
    }

    /// The port's ids with the pictures as these faults cut them, if the two fit together.
    pub fn prompt_with(&self, faults: &Faults) -> Option<Prompt> {
        let prompt = Prompt::prepare(self.model, self.request.as_ref()?, faults).ok()?;
        prompt.with_ids(self.ids.clone(), self.model).ok()
    }

    /// The port's ids without the pictures. The reference's manifest may still say where the crops lie.
    pub fn bare_prompt(&self) -> Prompt {
        let manifest = self.pair.dump(Side::Reference).manifest().filter(|_| self.ids == self.reference_ids);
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
        let mut prompt = Prompt::from_ids(self.ids.clone());
        prompt.crops = spans.filter(|span| span.prompt_rows().end <= self.ids.len()).map(crop).collect();
        prompt
    }

    pub fn own_positions(&self) -> Option<&[Position]> {
        self.own_positions.as_deref()
    }

    /// What a port with these ids and these faults in its pictures should have as positions.
    pub fn expected_positions(&self, faults: &Faults) -> Option<Vec<Position>> {
        let steps = self.decode_ids.len();
        let recorded = || read_positions(self.pair.dump(Side::Reference), self.ids.len(), steps).ok().flatten();
        let computed = || {
            let is_text = self.model.image_rows(&self.ids).is_empty();
            let prompt = self.prompt_with(faults).or_else(|| is_text.then(|| Prompt::from_ids(self.ids.clone())))?;
            Some(prompt.positions(self.model, steps))
        };
        if self.ids == self.reference_ids && faults.0.is_empty() { recorded().or_else(computed) } else { computed() }
    }
}

/// What `compare` could judge still gets its report, with fewer replays.
fn do_without<T>(what: &str, read: Result<Option<T>>) -> Option<T> {
    read.inspect_err(|error| note(format!("the replays do without {what}: {error:#}"))).ok()?
}
