//! The routes of a mixture of experts: how near each row is to other experts, and whether the port chose others.

use std::collections::BTreeSet;
use std::f32::consts::SQRT_2;

use layerbisect_dump::{Part, Site};

use crate::align::Aligned;

/// One layer's routes. Rows are counted through the prompt and on into the decode steps.
#[derive(Debug)]
pub(crate) struct Routes {
    pub layer: usize,
    /// As a share of the row's typical router logit, so that it compares with the router's relative error. NaN where
    /// the reference doesn't say.
    margins: Vec<f32>,
    /// Likewise, for the other pairs of a chosen expert and one that is left out, as far as they are near the edge.
    further_margins: Vec<Vec<f32>>,
    /// None where a side has no `experts` for the row.
    differs: Vec<Option<bool>>,
}

impl Routes {
    /// Of each layer for which the reference has a route tap. `steps` decode steps were fed alike on both sides.
    pub fn all(reference: &Aligned, ours: &Aligned, steps: usize) -> Vec<Self> {
        let taps = reference.views.keys().filter(|tap| tap.site.is_route());
        let layers: BTreeSet<usize> = taps.filter_map(|tap| tap.site.layer()).collect();
        layers.into_iter().map(|layer| Self::of(reference, ours, layer, steps)).collect()
    }

    pub fn margin(&self, row: usize) -> f64 {
        self.margins.get(row).map_or(f64::NAN, |&margin| margin.into())
    }

    /// The row's margin, and then the further ones.
    pub fn margins(&self, row: usize) -> impl Iterator<Item = f64> {
        let further = self.further_margins.get(row).into_iter().flatten();
        [self.margin(row)].into_iter().chain(further.map(|&margin| margin.into()))
    }

    pub fn differs(&self, row: usize) -> Option<bool> {
        *self.differs.get(row)?
    }

    fn of(reference: &Aligned, ours: &Aligned, layer: usize, steps: usize) -> Self {
        let mut routes = Self { layer, margins: Vec::new(), further_margins: Vec::new(), differs: Vec::new() };
        for decode in [false, true] {
            let [router, experts] = [Part::Router, Part::Experts].map(|part| Site::Layer(layer, part).tap(decode));
            let logits = reference.views.get(&router);
            let views = logits.into_iter().chain(reference.views.get(&experts));
            let rows =
                if decode { views.map(|view| view.rows.end).max().unwrap_or(0).min(steps) } else { reference.rows };
            let stated = reference.dump.route_margins(layer, decode).unwrap_or_default();
            for row in 0..rows {
                let [expected, found] = [reference, ours].map(|side| side.experts(layer, decode, row));
                let logits = logits.filter(|view| view.rows.contains(&row)).map(|view| view.row(row));
                let chosen = expected.as_ref().or(found.as_ref()).map_or(0, Vec::len);
                let gaps = logits.clone().map(|logits| gaps(logits, chosen)).unwrap_or_default();
                let margin = stated.get(row).or(gaps.first()).copied().unwrap_or(f32::NAN);
                let unit = logits.as_deref().map_or(1.0, root_mean_square);
                routes.margins.push(margin / unit);
                routes.further_margins.push(gaps.iter().skip(1).map(|gap| gap.max(margin) / unit).collect());
                routes.differs.push(expected.zip(found).map(|(expected, found)| expected != found));
            }
        }
        routes
    }
}

/// The changes of the logits, as L2 norms, that exchange one of the last few of the `chosen` best with one of the next few.
/// The smallest is first.
fn gaps(mut logits: Vec<f32>, chosen: usize) -> Vec<f32> {
    const FEW: usize = 3;
    logits.sort_by(|a, b| b.total_cmp(a));
    let (taken, left) = logits.split_at_checked(chosen).unwrap_or_default();
    taken
        .iter()
        .rev()
        .take(FEW)
        .flat_map(|taken| left.iter().take(FEW).map(move |left| (taken - left) / SQRT_2))
        .collect()
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32).sqrt()
}
