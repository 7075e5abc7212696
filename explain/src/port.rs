//! A dump as a backend needs it. Of the port, only its tensors are read, never its manifest.

use anyhow::{Context, Result};
use layerbisect_compare::{Pair, Report, Rows, Side, Status};
use layerbisect_dump::{Part, Site, Tap};

use crate::backend::{Matrix, Observed};

pub struct Port<'a> {
    pub pair: &'a Pair,
    /// Normally [`Side::Ours`]. Replaying the reference as if it were a port shows whether a backend is right.
    pub side: Side,
    taps: Vec<Tap>,
    pub reference_ids: Vec<i64>,
    pub ids: Vec<i64>,
    pub decode_ids: Vec<i64>,
    /// Whether the reference's positions won't do, because the port's differ or belong to other ids.
    pub has_own_positions: bool,
}

impl<'a> Port<'a> {
    pub fn new(pair: &'a Pair, side: Side, report: &Report) -> Result<Self> {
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
        let has_own_positions = side == Side::Ours && (is_wrong(false) || is_wrong(true) || ids != reference_ids);
        Ok(Self { pair, side, taps: pair.taps(side), reference_ids, ids, decode_ids, has_own_positions })
    }

    pub fn has(&self, tap: impl Into<Tap>) -> bool {
        self.taps.contains(&tap.into())
    }

    pub fn floats(&self, tap: impl Into<Tap>) -> Option<Rows<Matrix>> {
        self.pair.floats(self.side, tap)
    }

    /// The prompt's ids, followed for a decode step by the tokens that were fed.
    pub fn context(&self, decode: bool) -> Vec<i64> {
        if decode { [&self.ids[..], &self.decode_ids].concat() } else { self.ids.clone() }
    }

    pub fn observed(&self, tap: Tap) -> Option<Observed> {
        if tap.site == Site::Argmax {
            let Rows { values, present } = self.pair.ids(self.side, tap)?;
            return Some(Observed::Tokens { chosen: values, first_row: present.start });
        }
        let Rows { values, present } = self.floats(tap)?;
        Some(Observed::Floats { rows: values, first_row: present.start })
    }

    /// The taps at which a step ends, in the order that data flows.
    pub fn step_ends(&self) -> impl Iterator<Item = Tap> {
        let ends_a_step = |tap: &Tap| match tap.site {
            _ if tap.decode && self.decode_ids.is_empty() => false,
            Site::Argmax => !self.has(Site::Logits.tap(tap.decode)),
            // Engines dump a router's logits or its probabilities. A wrong route shows in the layer's output.
            site => !site.is_integer() && !site.is_route(),
        };
        self.taps.iter().copied().filter(ends_a_step)
    }

    /// The last tap of the residual stream before `to` of which the port dumped every row.
    pub fn text_step_start(&self, to: Tap) -> Option<Site> {
        let is_in_stream = |site: &Site| matches!(site, Site::Embed | Site::Layer(_, Part::Out) | Site::FinalNorm);
        let earlier = self.taps.iter().filter(|tap| !tap.decode && tap.site < to.site).map(|tap| tap.site);
        earlier.filter(is_in_stream).rfind(|&site| {
            self.has_rows(site.into(), self.ids.len())
                && (!to.decode || self.has_rows(site.tap(true), self.decode_ids.len()))
        })
    }

    fn has_rows(&self, tap: Tap, count: usize) -> bool {
        self.pair.shape(self.side, tap).is_some_and(|(rows, _)| rows.start == 0 && rows.end >= count)
    }
}
