//! Which parts of the model each step runs, and so which faults it can have.

use std::collections::BTreeSet;
use std::ops::Range;

use layerbisect_dump::{Site, Tap};

use super::inputs::Inputs;
use crate::faults::{Edit, Fault};
use crate::geometry::Size;
use crate::models::{Model, Tower};

/// What starting a layer's few dozen small kernels costs, in the operations that would take as long.
const OVERHEAD: f64 = 6e7;

/// The part of the model between one of the port's taps and the next.
#[derive(Debug, Clone, PartialEq)]
pub struct Span {
    /// The port's tap that it starts from. `None` is the request: the pictures, or the ids and image rows.
    pub from: Option<Site>,
    pub to: Tap,
    /// The tower's outputs that it needs and the port didn't dump, each with the tap that they are replayed from.
    pub borrowed: Vec<Span>,
    /// About how many floating-point operations a replay takes.
    pub cost: f64,
}

impl Span {
    pub fn is_text(&self) -> bool {
        self.to.site.is_per_token()
    }

    pub fn text_layers(&self, model: &Model) -> Range<usize> {
        let after = |site: Site| match site {
            Site::Layer(layer, _) => layer + 1,
            _ if site >= Site::FinalNorm => model.text.layers.len(),
            _ => 0,
        };
        self.from.map_or(0, after)..after(self.to.site)
    }

    pub fn tower_blocks(&self, tower: &Tower) -> Range<usize> {
        let after = |site: Site| blocks_before(tower, site);
        if self.is_text() { 0..0 } else { self.from.map_or(0, after)..after(self.to.site) }
    }

    /// `None` if the fault can't be in this step, or else the layers of the step that can have it.
    /// The final norm counts as the layer after the last.
    pub fn scope(&self, fault: &Fault, possible: &[usize], model: &Model) -> Option<BTreeSet<usize>> {
        let scopes = self.borrowed.iter().chain([self]).filter_map(|step| step.own_scope(fault, possible, model));
        scopes.reduce(|all, more| &all | &more)
    }

    fn own_scope(&self, fault: &Fault, possible: &[usize], model: &Model) -> Option<BTreeSet<usize>> {
        let (layers, to) = (self.text_layers(model), self.to.site);
        let passes = |site: Site| self.from < Some(site) && site <= to;
        let whole = |holds: bool| holds.then(BTreeSet::new);
        let within = |range: Range<usize>, more: Option<usize>| {
            let layers: BTreeSet<_> =
                possible.iter().copied().filter(|layer| range.contains(layer)).chain(more).collect();
            (!layers.is_empty()).then_some(layers)
        };
        match fault.edit {
            Edit::Ids(_) | Edit::Layout(_) | Edit::CacheKey(_) => None,
            Edit::Picture(_) | Edit::PixelSpec(_) => whole(!self.is_text() && self.from.is_none()),
            Edit::Patches(_) => whole(!self.is_text() && self.from <= Some(Site::Pixels)),
            Edit::TowerInput(_) => whole(!self.is_text() && passes(Site::VisionEmbed)),
            Edit::TowerBlock(_) => within(self.tower_blocks(&model.vision.as_ref()?.tower), None),
            Edit::Projector(_) => whole(to == Site::Pooled),
            Edit::ImageRows(..) => whole(to == Site::Pooled || self.is_text() && self.from.is_none()),
            Edit::Deepstack(_) => within(self.deepstack_sets(model), None),
            Edit::Positions(_) | Edit::Layer(_) | Edit::Cache(..) | Edit::Restore(_) => within(layers, None),
            Edit::Norm(_) => within(layers, passes(Site::FinalNorm).then_some(model.text.layers.len())),
            Edit::Head(_) => whole(to >= Site::FinalNorm),
        }
    }

    /// The sets that are added within this step, each before the layer after its own.
    pub fn deepstack_sets(&self, model: &Model) -> Range<usize> {
        let sets = model.vision.as_ref().map_or(0, |vision| vision.tower.deepstack.len());
        let layers = self.text_layers(model);
        let reaches_norm = self.from < Some(Site::FinalNorm) && self.to.site >= Site::FinalNorm;
        let end = if reaches_norm { layers.end } else { layers.end.saturating_sub(1) };
        if layers.is_empty() && !reaches_norm { 0..0 } else { layers.start.saturating_sub(1)..end.min(sets) }
    }
}

fn blocks_before(tower: &Tower, site: Site) -> usize {
    match site {
        Site::VisionLayer(block) => block + 1,
        Site::Deepstack(set) => tower.deepstack.get(set).map_or(0, |(block, _)| block + 1),
        Site::Pooled => tower.blocks.len(),
        _ => 0,
    }
}

/// Every step of the port that can be replayed, in the order that data flows. `grids` are those of its crops.
pub fn spans(inputs: &Inputs, grids: Option<&[Size]>) -> Vec<Span> {
    let planner = Planner { inputs, grids: grids.filter(|grids| !grids.is_empty()) };
    let span = |to: Tap| if to.site.is_per_token() { planner.text_step(to) } else { planner.tower_step(to.site) };
    inputs.port.step_ends().filter_map(span).collect()
}

struct Planner<'a> {
    inputs: &'a Inputs<'a>,
    grids: Option<&'a [Size]>,
}

impl Planner<'_> {
    fn tower_step(&self, to: Site) -> Option<Span> {
        let (tower, grids) = (&self.inputs.model.vision.as_ref()?.tower, self.grids?);
        let blocks = blocks_before(tower, to);
        if blocks > tower.blocks.len() || matches!(to, Site::Deepstack(set) if set >= tower.deepstack.len()) {
            return None;
        }
        let mut trunk = [Site::Pixels, Site::VisionEmbed].into_iter().chain((0..blocks).map(Site::VisionLayer));
        let from = trunk.rfind(|&site| site < to && self.inputs.port.has(site));
        let step = Span { from, to: to.into(), borrowed: Vec::new(), cost: 0.0 };
        let patches = grids.iter().map(|grid| grid.area()).sum::<i64>() as f64;
        let layer = OVERHEAD + 30.0 * patches * (tower.width as f64).powi(2);
        let pixels = if from.is_none() { 1e3 * patches * (tower.packing.patch() as f64).powi(2) } else { 0.0 };
        Some(Span { cost: pixels + layer * step.tower_blocks(tower).len().max(1) as f64, ..step })
    }

    fn text_step(&self, to: Tap) -> Option<Span> {
        let Inputs { port, model, .. } = self.inputs;
        let text = &model.text;
        if !self.inputs.has_valid_ids() || to.site.layer() >= Some(text.layers.len()) {
            return None;
        }
        let from = port.text_step_start(to);
        let mut step = Span { from, to, borrowed: Vec::new(), cost: 0.0 };

        let needed =
            from.is_none().then_some(Site::Pooled).into_iter().chain(step.deepstack_sets(model).map(Site::Deepstack));
        let has_pictures = !model.image_rows(&port.ids).is_empty();
        step.borrowed =
            needed.filter(|&site| has_pictures && !port.has(site)).filter_map(|site| self.tower_step(site)).collect();
        let (rows, width) = (port.ids.len() as f64, text.width as f64);
        let head = if to.site >= Site::Logits { 2.0 * rows * width * text.vocab as f64 } else { 0.0 };
        step.cost = head + (OVERHEAD + 24.0 * rows * width * width) * step.text_layers(model).len().max(1) as f64;
        Some(step)
    }
}
