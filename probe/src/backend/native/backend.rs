//! Our own forward as a backend, with the catalogue as its hypotheses.

use std::rc::Rc;

use layerbisect_compare::Side;
use layerbisect_dump::Site;
use layerbisect_explain::{Backend, Candidates, Draw, Matrix, Observed, Scoped, Step, StepInputs};
use ndarray::{Array2, ArrayD, Axis};
use tch::Tensor;

use super::hypotheses::{hypothesis, injection};
use super::inputs::Inputs;
use super::replay::Replayer;
use super::span::{Span, spans};
use crate::faults::{self, Edit, Fault, Faults};
use crate::tensors::{to_array, to_host};

pub struct Native<'a> {
    replayer: &'a Replayer<'a>,
    /// Faults in how pictures are cut, which the ids have shown. Every replay has them.
    given: Faults,
    spans: Vec<Span>,
    steps: Vec<Step>,
    hypotheses: Vec<Vec<Scoped>>,
}

impl<'a> Native<'a> {
    pub fn new(replayer: &'a Replayer<'a>, given: Faults) -> Self {
        let (Inputs { model, port, .. }, framing) = (replayer.inputs, replayer.framing(&given));
        let spans = spans(replayer.inputs, framing.has_pictures.then(|| framing.prompt.grids()).as_deref());

        let mut hypotheses = vec![Vec::new(); spans.len()];
        // Only the first layers get deepstack rows, and they are of one kind with the others all the same.
        let mut faults_of_kind = vec![Vec::new(); spans.len()];
        let has_image_rows = !model.image_rows(&port.ids).is_empty();
        let can_act = |fault: &Fault| has_image_rows || !matches!(fault.edit, Edit::ImageRows(..));
        for fault in faults::all().filter(|fault| fault.applies_to(model) && can_act(fault)) {
            let Some(hypothesis) = hypothesis(fault, model, &framing).map(Rc::new) else { continue };
            let possible = fault.layers_in(model);
            for (index, span) in spans.iter().enumerate() {
                let Some(layers) = span.scope(fault, &possible, model) else { continue };
                // After right pixels, a wrong order of patches is inside the tower.
                let is_in_tower =
                    matches!(fault.edit, Edit::Patches(_)) && port.has(Site::Pixels) && span.from.is_some();
                let layers = (is_in_tower || !layers.is_empty()).then_some(layers);
                hypotheses[index].push(Scoped { hypothesis: hypothesis.clone(), layers });
                if !matches!(fault.edit, Edit::Deepstack(_)) {
                    faults_of_kind[index].push(fault.id);
                }
            }
        }

        let part = |index: usize| if let Site::Layer(_, part) = spans[index].to.site { Some(part) } else { None };
        let are_alike = |a: usize, b: usize| part(a) == part(b) && faults_of_kind[a] == faults_of_kind[b];
        let step = |(index, span): (usize, &Span)| Step {
            from: span.from,
            to: span.to,
            layers: span.text_layers(model),
            context: port.context(span.to.decode).len(),
            kind: (0..index).find(|&earlier| are_alike(earlier, index)).unwrap_or(index),
            cost: span.cost,
        };
        let steps = spans.iter().enumerate().map(step).collect();
        Self { replayer, given, spans, steps, hypotheses }
    }

    /// The given faults and these.
    pub fn faults(&self, mistakes: &Candidates) -> Faults {
        self.given.and(&Faults(mistakes.0.iter().map(injection).collect()))
    }

    pub fn first_step_after_pictures(&self) -> Option<usize> {
        self.spans.iter().position(|span| !span.is_text() || !span.borrowed.is_empty())
    }

    /// Pixels are judged patch by patch.
    fn patches(&self, pixels: &Tensor) -> Option<Tensor> {
        Some(self.replayer.inputs.model.vision.as_ref()?.tower.packing.patches(pixels))
    }
}

impl Backend for Native<'_> {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn observed(&self, step: usize) -> Option<Observed> {
        if self.steps[step].to.site != Site::Pixels {
            return self.replayer.inputs.port.observed(self.steps[step].to);
        }
        let patches = self.patches(&self.replayer.ports_pixels(&self.given)?)?;
        Some(Observed::Floats { rows: to_array(&patches), first_row: 0 })
    }

    fn hypotheses(&self, step: usize) -> Vec<Scoped> {
        self.hypotheses[step].clone()
    }

    fn hypothesis_noun(&self) -> &'static str {
        "fault in the catalogue"
    }

    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix> {
        let output = self.replayer.run(&self.spans[step], &self.faults(mistakes), noise)?;
        if self.steps[step].to.site != Site::Pixels {
            return Some(to_array(&output));
        }
        let mut patches = self.patches(&output)?;
        if let Some(Draw { index, .. }) = noise {
            // Correct decoders and resizers differ by a grey level here and there.
            tch::manual_seed(index as i64);
            let grey_level = self.replayer.inputs.model.vision.as_ref()?.pixels.grey_level();
            patches = &patches + (patches.rand_like() - 0.5) * 2.0 * grey_level;
        }
        Some(to_array(&patches))
    }

    fn replay_first_rows(
        &self,
        step: usize,
        mistakes: &Candidates,
        noise: Option<Draw>,
        rows: usize,
    ) -> Option<Matrix> {
        Some(to_array(&self.replayer.run_text(&self.spans[step], &self.faults(mistakes), noise, Some(rows))?))
    }

    fn inputs(&self, step: usize) -> StepInputs {
        let (span, Step { layers, context, .. }) = (&self.spans[step], &self.steps[step]);
        let (Inputs { model, port, .. }, framing) = (self.replayer.inputs, self.replayer.framing(&self.given));
        let input = self.replayer.input(span, &self.given).and_then(|input| {
            ArrayD::from_shape_vec(Vec::from_iter(input.size().into_iter().map(|size| size as usize)), to_host(&input))
                .ok()
        });
        let positions = framing.positions.as_ref().filter(|_| !layers.is_empty());
        let positions = positions.map(|rows| Array2::from_shape_fn((3, *context), |(plane, row)| rows[row][plane]));
        let of_either_side = |set| port.floats(set).or_else(|| port.pair.floats(Side::Reference, set));
        let sets: Vec<_> = span.deepstack_sets(model).map(Site::Deepstack).filter_map(of_either_side).collect();
        let deepstack = ndarray::stack(Axis(0), &Vec::from_iter(sets.iter().map(|set| set.values.view()))).ok();
        StepInputs { input, positions, deepstack }
    }
}
