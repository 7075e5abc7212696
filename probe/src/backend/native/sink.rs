//! Where a replay's taps go.

use std::collections::HashMap;

use anyhow::Result;
use layerbisect_compare::Rows;
use layerbisect_dump::{Part, Site};
use layerbisect_explain::{Observed, Port, TOP_LOGITS};
use tch::Tensor;

use super::span::Span;
use crate::layers::Taps;
use crate::tensors::{from_array, row_count, table, take_rows};

/// Catches the step's output, and goes on with the port's own block outputs where it dumped them.
pub struct Sink<'a> {
    port: &'a Port<'a>,
    to: Site,
    rows_seen: HashMap<Site, usize>,
    /// The port's token at each row, for a step that ends in `argmax`.
    choices: Vec<i64>,
    pub caught: Vec<Tensor>,
}

impl<'a> Sink<'a> {
    pub fn new(port: &'a Port<'a>, step: &Span) -> Self {
        let mut choices = vec![0; port.ids.len() + port.decode_ids.len()];
        if step.to.site == Site::Argmax
            && let Some(Observed::Tokens { chosen, first_row }) = port.observed(step.to)
        {
            let first = first_row + if step.to.decode { port.ids.len() } else { 0 };
            choices.iter_mut().skip(first).zip(chosen).for_each(|(choice, chosen)| *choice = chosen);
        }
        Self { port, to: step.to.site, rows_seen: HashMap::new(), choices, caught: Vec::new() }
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
        match site {
            _ if site == self.to => self.caught.push(rows.shallow_clone()),
            Site::Logits => self.caught.push(summarise_logits(&rows, &self.choices[first..first + row_count(&rows)])),
            Site::Layer(_, Part::Attn | Part::Mlp) => return Ok(self.ports_own(site, first, &rows).unwrap_or(rows)),
            _ => {}
        }
        Ok(rows)
    }
}

/// The rows that a backend gives for a step that ends in `argmax`.
fn summarise_logits(logits: &Tensor, choices: &[i64]) -> Tensor {
    let chosen = table(choices, logits).clamp(0, logits.size()[1] - 1).unsqueeze(1);
    let spread = (logits - logits.mean_dim(1, true, None)).square().mean_dim(1, true, None).sqrt();
    Tensor::cat(&[logits.gather(1, &chosen, false), logits.topk(TOP_LOGITS as i64, 1, true, true).0], 1) / spread
}
