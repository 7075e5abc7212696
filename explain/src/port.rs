//! A dump as a backend needs it. Of the port, only its tensors are read, never its manifest.

use anyhow::{Context, Result};
use itertools::Itertools;
use layerbisect_compare::{Pair, Report, Rows, Side, Status};
use layerbisect_dump::{Part, Site, Tap, TopK};
use ndarray::{Array1, Array2, Axis, s};

use crate::backend::{Matrix, Observed};

pub struct Port<'a> {
    pub pair: &'a Pair,
    /// Normally [`Side::Ours`]. Replaying the reference as if it were a port shows whether a backend is right.
    pub side: Side,
    taps: Vec<Tap>,
    /// The first tap of a dump whose rows were not all written. Zeros prove nothing, so no step reaches it.
    first_unwritten: Option<Tap>,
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
        let first_unwritten = if side == Side::Ours { first_unwritten(pair, report) } else { None };
        Ok(Self {
            pair,
            side,
            taps: pair.taps(side),
            first_unwritten,
            reference_ids,
            ids,
            decode_ids,
            has_own_positions,
        })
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

    /// The port's best tokens, if the step to `tap` is judged by them. That is `logits` in a dump that has no others.
    fn best_tokens(&self, tap: Tap) -> Option<Rows<TopK>> {
        (tap.site == Site::Logits && !self.has(tap)).then_some(())?;
        let Rows { values: TopK { mut ids, mut logits }, present } = self.pair.top_k(self.side, tap.decode)?;
        // A server gives no prompt rows, or fewer tokens in some rows. There the best token stands in again.
        let is_filled = |id: i64, logit: f32| id >= 0 && logit != f32::NEG_INFINITY;
        let first = (0..ids.nrows()).find(|&row| is_filled(ids[[row, 1]], logits[[row, 1]]))?;
        for (mut ids, mut logits) in ids.outer_iter_mut().zip(logits.outer_iter_mut()) {
            let best = if is_filled(ids[0], logits[0]) { (ids[0], logits[0]) } else { (0, 0.0) };
            for (id, logit) in ids.iter_mut().zip(&mut logits).filter(|(id, logit)| !is_filled(**id, **logit)) {
                (*id, *logit) = best;
            }
        }
        let values = TopK { ids: ids.slice_move(s![first.., ..]), logits: logits.slice_move(s![first.., ..]) };
        Some(Rows { values, present: present.start + first..present.end })
    }

    /// The tokens whose logits the step to `tap` is judged by: each row's choice, or its best ones. Rows that the port
    /// lacks have zeros.
    pub fn tokens(&self, tap: Tap) -> Option<Array2<i64>> {
        let (ids, present) = if tap.site == Site::Argmax {
            self.pair.ids(self.side, tap).map(|ids| (Array1::from(ids.values).insert_axis(Axis(1)), ids.present))?
        } else {
            self.best_tokens(tap).map(|best| (best.values.ids, best.present))?
        };
        let rows = if tap.decode { self.decode_ids.len() } else { self.ids.len() };
        let mut all = Array2::zeros((rows.max(present.end), ids.ncols()));
        all.slice_mut(s![present, ..]).assign(&ids);
        Some(all)
    }

    pub fn observed(&self, tap: Tap) -> Option<Observed> {
        if let Some(Rows { values: TopK { logits, .. }, present }) = self.best_tokens(tap) {
            let means = logits.mean_axis(Axis(1))?.insert_axis(Axis(1));
            return Some(Observed::Floats { rows: logits - means, first_row: present.start });
        }
        if tap.site == Site::Argmax {
            let Rows { values, present } = self.pair.ids(self.side, tap)?;
            return Some(Observed::Tokens { chosen: values, first_row: present.start });
        }
        let Rows { values, present } = self.floats(tap)?;
        Some(Observed::Floats { rows: values, first_row: present.start })
    }

    /// The taps at which a step ends, in the order that data flows.
    pub fn step_ends(&self) -> impl Iterator<Item = Tap> {
        let best_rows = |decode| self.best_tokens(Site::Logits.tap(decode)).map(|best| best.present.len());
        let ends_a_step = |tap: &Tap| match tap.site {
            _ if tap.decode && self.decode_ids.is_empty() => false,
            _ if self.first_unwritten.is_some_and(|first| *tap >= first) => false,
            Site::Argmax => {
                let rows = self.pair.ids(self.side, *tap).map(|ids| ids.present.len());
                !self.has(Site::Logits.tap(tap.decode)) && best_rows(tap.decode) < rows
            }
            // Engines dump a router's logits or its probabilities. A wrong route shows in the layer's output.
            site => !site.is_integer() && !site.is_route(),
        };
        let of_best = [false, true].into_iter().filter(|&decode| best_rows(decode).is_some());
        let taps = self.taps.iter().copied().chain(of_best.map(|decode| Site::Logits.tap(decode)));
        taps.filter(ends_a_step).sorted()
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

/// A bug can make zeros of an embedding or of a block's output, but not of a layer's.
fn first_unwritten(pair: &Pair, report: &Report) -> Option<Tap> {
    let has_zero_rows = |tap: &Tap| match report.tap_report(*tap) {
        Some(compared) => !compared.unwritten.is_empty(),
        None => pair
            .floats(Side::Ours, *tap)
            .is_some_and(|rows| rows.values.outer_iter().any(|row| row.iter().all(|&value| value == 0.0))),
    };
    let floats = pair.taps(Side::Ours).into_iter().filter(|tap| !tap.site.is_integer());
    let with_zeros: Vec<Tap> = floats.filter(has_zero_rows).collect();
    let is_output = |tap: &&Tap| matches!(tap.site, Site::Layer(_, Part::Out) | Site::VisionLayer(_) | Site::FinalNorm);
    let output = with_zeros.iter().find(is_output)?;
    with_zeros.iter().copied().find(|tap| tap.decode == output.decode)
}
