//! Rows that repeat one another. Rounding moves them all the same way, so together they are one draw of noise.

use layerbisect_dump::{Part, Precision, Site, Tap};

use crate::{Pair, RowKind};

pub(super) struct Repeats<'a> {
    pair: &'a Pair,
    tap: Tap,
    /// The token of each of the tap's rows, where it has one.
    ids: Vec<i64>,
    shares_errors: bool,
}

impl<'a> Repeats<'a> {
    pub fn new(pair: &'a Pair, tap: Tap, precision: Precision) -> Self {
        let shares_errors = precision.is_quantised() && matches!(tap.site, Site::Layer(_, Part::Attn));
        let ids = pair.reference.ids(Site::Ids.tap(tap.decode)).filter(|_| tap.site.is_per_token());
        Self { pair, tap, ids: ids.map(|ids| ids.values).unwrap_or_default(), shares_errors }
    }

    /// How many of these rows differ in their token or in the one before it. Each row of a picture is its own.
    ///
    /// Attention mixes the same quantised values into all rows, so their errors there have much in common.
    pub fn distinct(&self, rows: &[usize]) -> usize {
        let context = |&row: &usize| {
            let is_text = self.pair.layout().kind(self.tap, row) != RowKind::Image;
            self.ids.get(row.saturating_sub(1)..=row).filter(|_| is_text).ok_or(row)
        };
        let mut contexts: Vec<_> = rows.iter().map(context).collect();
        contexts.sort_unstable();
        contexts.dedup();
        if self.shares_errors { contexts.len().isqrt() } else { contexts.len() }
    }
}
