//! Where a replay's taps go.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use layerbisect_compare::Rows;
use layerbisect_dump::{Part, Site};
use layerbisect_explain::{Port, TOP_LOGITS};
use ndarray::{Array2, Axis, s};
use tch::Tensor;

use super::span::Span;
use crate::layers::Taps;
use crate::tensors::{from_array, row_count, table, take_rows};

/// Catches the step's output, and goes on with the port's own block outputs where it dumped them.
pub struct Sink<'a> {
    port: &'a Port<'a>,
    to: Site,
    rows_seen: HashMap<Site, usize>,
    /// For each row, the port's choice in a step that ends in `argmax`, or its best tokens in one that ends in those.
    tokens: Option<Array2<i64>>,
    pub caught: Vec<Tensor>,
}

impl<'a> Sink<'a> {
    pub fn new(port: &'a Port<'a>, step: &Span) -> Self {
        let tokens = port.tokens(step.to).map(|tokens| {
            let prompt = Array2::zeros((if step.to.decode { port.ids.len() } else { 0 }, tokens.ncols()));
            ndarray::concatenate![Axis(0), prompt, tokens]
        });
        Self { port, to: step.to.site, rows_seen: HashMap::new(), tokens, caught: Vec::new() }
    }

    /// In a step to the port's best tokens, gives those. The sink then expects only their logits, in that order.
    pub fn narrow_vocabulary(&mut self, vocab: i64) -> Option<Vec<i64>> {
        let tokens = self.tokens.as_mut().filter(|tokens| tokens.ncols() > 1)?;
        tokens.mapv_inplace(|token| token.clamp(0, vocab - 1));
        let kept = Vec::from_iter(BTreeSet::from_iter(tokens.iter().copied()));
        tokens.mapv_inplace(|token| kept.partition_point(|&other| other < token) as i64);
        Some(kept)
    }

    fn ports_own(&self, site: Site, first: usize, like: &Tensor) -> Option<Tensor> {
        let decode_row = first.checked_sub(self.port.ids.len());
        let Rows { values, present } = self.port.floats(site.tap(decode_row.is_some()))?;
        let first = decode_row.unwrap_or(first);
        let rows = first..first + row_count(like);
        (present.start == 0 && rows.end <= present.end)
            .then(|| take_rows(&from_array(&values, like.device()), &rows))
            .filter(|own| own.size() == like.size())
    }
}

impl Taps for Sink<'_> {
    fn tap(&mut self, site: Site, rows: Tensor) -> Result<Tensor> {
        let seen = self.rows_seen.entry(site).or_default();
        let first = std::mem::replace(seen, *seen + row_count(&rows));
        match (site, &self.tokens) {
            (Site::Logits, Some(tokens)) => {
                let ids = Vec::from_iter(tokens.slice(s![first..first + row_count(&rows), ..]).iter().copied());
                let ids = table(&ids, &rows).view([-1, tokens.ncols() as i64]).clamp(0, rows.size()[1] - 1);
                self.caught.push(summarise_logits(&rows, &ids));
            }
            _ if site == self.to => self.caught.push(rows.shallow_clone()),
            (Site::Layer(_, Part::Attn | Part::Mlp), _) => {
                return Ok(self.ports_own(site, first, &rows).unwrap_or(rows));
            }
            _ => {}
        }
        Ok(rows)
    }
}

/// The rows that a backend gives for a step that ends in one token for each row, or in several.
fn summarise_logits(logits: &Tensor, tokens: &Tensor) -> Tensor {
    let centred = |rows: &Tensor| rows - rows.mean_dim(1, true, None);
    let of_tokens = logits.gather(1, tokens, false);
    if tokens.size()[1] > 1 {
        return centred(&of_tokens);
    }
    let spread = centred(logits).square().mean_dim(1, true, None).sqrt();
    Tensor::cat(&[of_tokens, logits.topk(TOP_LOGITS as i64, 1, true, true).0], 1) / spread
}
