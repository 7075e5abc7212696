//! Runs one step on the port's own input, so that no error is carried in from before.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use layerbisect_compare::Side;
use layerbisect_dump::{Site, Tap};
use layerbisect_explain::Draw;
use tch::Tensor;

use super::inputs::Inputs;
use super::sink::Sink;
use super::span::Span;
use crate::faults::{Faults, Injection};
use crate::inputs::Position;
use crate::layers::Taps;
use crate::models::Model;
use crate::rounding::Rounding;
use crate::run::{Ending, Hooks, Prompt, Sequence, TextRun};
use crate::tensors::{table, take_rows};

pub struct Replayer<'a> {
    pub inputs: &'a Inputs<'a>,
    framings: RefCell<HashMap<String, Rc<Framing>>>,
    /// The tower's outputs that text steps borrowed, by tap, faults and draw. Each serves many replays.
    borrowed: RefCell<HashMap<String, Option<Tensor>>>,
}

/// The prompt and positions that go with one way of cutting the pictures.
pub struct Framing {
    pub prompt: Prompt,
    pub has_pictures: bool,
    pub positions: Option<Vec<Position>>,
    pixels_shape: OnceCell<Option<Vec<i64>>>,
}

impl<'a> Replayer<'a> {
    pub fn new(inputs: &'a Inputs<'a>) -> Self {
        Self { inputs, framings: RefCell::default(), borrowed: RefCell::default() }
    }

    pub fn framing(&self, faults: &Faults) -> Rc<Framing> {
        let (inputs, faults) = (self.inputs, faults.those(shapes_pictures));
        let make = || {
            let prompt = inputs.prompt_with(&faults);
            Rc::new(Framing {
                has_pictures: prompt.is_some(),
                prompt: prompt.unwrap_or_else(|| inputs.bare_prompt()),
                positions: inputs.own_positions().map(<[_]>::to_vec).or_else(|| inputs.expected_positions(&faults)),
                pixels_shape: OnceCell::new(),
            })
        };
        self.framings.borrow_mut().entry(faults.to_string()).or_insert_with(make).clone()
    }

    /// The step's output with these faults. `None` if the dumps lack something that it needs.
    pub fn run(&self, step: &Span, faults: &Faults, draw: Option<Draw>) -> Option<Tensor> {
        if step.is_text() { self.run_text(step, faults, draw, None) } else { self.run_tower(step, faults, draw) }
    }

    /// The port's `pixels`, in the shape that these faults give them.
    pub fn ports_pixels(&self, faults: &Faults) -> Option<Tensor> {
        let (framing, values) = (self.framing(faults), self.ports(Site::Pixels)?);
        let make = || Some(framing.prompt.pixels(self.inputs.model, &faults.those(shapes_pictures))?.size());
        let shape = framing.pixels_shape.get_or_init(make).as_ref()?;
        (shape.iter().product::<i64>() == values.numel() as i64).then(|| values.view(&shape[..]))
    }

    fn ports(&self, tap: impl Into<Tap>) -> Option<Tensor> {
        self.inputs.tensor(self.inputs.port.side, tap)
    }

    /// What the step starts from, as the port had it.
    pub fn input(&self, step: &Span, faults: &Faults) -> Option<Tensor> {
        match step.from? {
            Site::Pixels => self.ports_pixels(faults),
            from if step.to.decode => {
                let steps = take_rows(&self.ports(from.tap(true))?, &(0..self.inputs.port.decode_ids.len()));
                Some(Tensor::cat(&[self.ports(from)?, steps], 0))
            }
            from => self.ports(from),
        }
    }

    fn run_pixels(&self, model: &Model, faults: &Faults) -> Option<Tensor> {
        self.framing(faults).prompt.pixels(model, faults)
    }

    fn run_tower(&self, step: &Span, faults: &Faults, draw: Option<Draw>) -> Option<Tensor> {
        let (model, framing, rounding) =
            (faults.model(self.inputs.model), self.framing(faults), rounding(self.inputs.model, draw));
        let (tower, grids) = (&model.vision.as_ref().filter(|_| framing.has_pictures)?.tower, framing.prompt.grids());
        let blocks = step.tower_blocks(tower);
        let mut x = match step.from {
            None => self.run_pixels(&model, faults)?,
            // A patch order that was found after right pixels acts inside the tower.
            Some(Site::Pixels) => {
                let inside = faults.those(|injection| injection.layers.is_some());
                inside.pixels(self.input(step, faults)?, tower.packing, &grids)
            }
            Some(_) => self
                .input(step, faults)
                .filter(|x| x.size() == [tower.rows_after(blocks.start, &grids), tower.width])?,
        };
        if step.to.site == Site::Pixels {
            return Some(x);
        }
        if step.from <= Some(Site::Pixels) {
            x = tower.embed(&x, &grids, rounding);
        }
        x = blocks.fold(x, |x, block| tower.block(block, &x, &grids, rounding));
        Some(match step.to.site {
            Site::Pooled => tower.project(&x, &framing.prompt.crops, rounding),
            Site::Deepstack(set) => tower.deepstack_rows(set, &x, &grids, rounding),
            _ => x,
        })
    }

    /// One of the tower's outputs: the port's own, or else a replay, or else the reference's.
    fn image_rows(&self, site: Site, step: &Span, faults: &Faults, draw: Option<Draw>) -> Option<Tensor> {
        let Inputs { model, port, .. } = self.inputs;
        let replayed = || self.borrow(step.borrowed.iter().find(|borrowed| borrowed.to.site == site)?, faults, draw);
        let rows = self.ports(site).or_else(replayed).or_else(|| self.inputs.tensor(Side::Reference, site))?;
        (rows.size() == [model.image_rows(&port.ids).len() as i64, model.text.width]).then_some(rows)
    }

    fn borrow(&self, tower_step: &Span, faults: &Faults, draw: Option<Draw>) -> Option<Tensor> {
        let model = self.inputs.model;
        let faults = faults.those(|injection| {
            let layers = Vec::from_iter(injection.layers.iter().flatten().copied());
            shapes_pictures(injection) || tower_step.scope(injection.fault, &layers, model).is_some()
        });
        let replay = || {
            let is_the_references = tower_step.from.is_none() && draw.is_none() && faults.0.is_empty();
            let references = is_the_references.then(|| self.inputs.tensor(Side::Reference, tower_step.to)).flatten();
            references.or_else(|| self.run_tower(tower_step, &faults, draw))
        };
        let key = format!("{} {faults} {draw:?}", tower_step.to);
        self.borrowed.borrow_mut().entry(key).or_insert_with(replay).as_ref().map(Tensor::shallow_clone)
    }

    /// `pooled` and the deepstack sets, as far as a text step adds them.
    fn image_inputs(&self, step: &Span, faults: &Faults, draw: Option<Draw>) -> Option<(Option<Tensor>, Vec<Tensor>)> {
        let (model, rows) = (self.inputs.model, |site| self.image_rows(site, step, faults, draw));
        if model.image_rows(&self.inputs.port.ids).is_empty() {
            return Some((None, Vec::new()));
        }
        // Sets of earlier layers are never added here, so any will do for them.
        let sets = step.deepstack_sets(model);
        let deepstack =
            (0..sets.end).filter(|_| !sets.is_empty()).map(|set| rows(Site::Deepstack(set.max(sets.start))));
        let pooled = if step.from.is_none() { Some(rows(Site::Pooled)?) } else { None };
        Some((pooled, deepstack.collect::<Option<_>>()?))
    }

    /// With `end`, only the prompt's rows before it are run.
    pub fn run_text(&self, step: &Span, faults: &Faults, draw: Option<Draw>, end: Option<usize>) -> Option<Tensor> {
        let (port, framing) = (&self.inputs.port, self.framing(faults));
        let (mut model, prompt_rows) = (faults.model(self.inputs.model), port.ids.len());
        let positions = framing.positions.as_ref()?;
        model.text.fit_length(&positions[..prompt_rows]);
        let (pooled, deepstack) = self.image_inputs(step, faults, draw)?;
        // The logits of a few tokens need only a few rows of the head.
        let mut sink = Sink::new(&self.inputs.port, step);
        if let Some(tokens) = sink.narrow_vocabulary(model.text.vocab) {
            model.text.head.linear =
                model.text.head.linear.derive(move |all| all.index_select(0, &table(&tokens, &all)));
        }

        let (sequence, rounding) =
            (Sequence::new(&model, faults, &framing.prompt, positions), rounding(self.inputs.model, draw));
        let ids = port.context(step.to.decode);
        let hidden = match step.from {
            Some(_) => self.input(step, faults).filter(|x| x.size() == [ids.len() as i64, model.text.width])?,
            None => sequence.embed(&ids, pooled.as_ref(), rounding),
        };
        let mut run = TextRun::new(&model.text, faults, rounding, step.text_layers(&model), ending(step.to.site));
        let ran = match (step.from, step.to.site) {
            (_, Site::Embed) => sink.tap(Site::Embed, take_rows(&hidden, &(0..end.unwrap_or(ids.len())))).map(drop),
            (Some(Site::FinalNorm), _) => {
                run.make_logits(&take_rows(&hidden, &(0..end.unwrap_or(ids.len()))), &mut sink)
            }
            _ => {
                let prompt = sequence.prefill(take_rows(&hidden, &(0..prompt_rows)), 0, &deepstack);
                let steps = sequence.prefill(take_rows(&hidden, &(prompt_rows..ids.len())), prompt_rows, &[]);
                run.feed(&prompt, 0..end.unwrap_or(prompt_rows), 0, &mut sink)
                    .and_then(|()| if step.to.decode { run.extend(&steps, &mut sink) } else { Ok(()) })
            }
        };
        let output = ran.ok().map(|()| Tensor::cat(&sink.caught, 0))?;
        Some(if step.to.decode { take_rows(&output, &(prompt_rows..ids.len())) } else { output })
    }
}

fn shapes_pictures(injection: &Injection) -> bool {
    injection.fault.shapes_pictures()
}

fn rounding(model: &Model, draw: Option<Draw>) -> Rounding {
    draw.map_or(Rounding::EXACT, |Draw { precision, index }| {
        tch::manual_seed(index as i64);
        model.as_its_engine(Rounding::noise(precision, index))
    })
}

fn ending(to: Site) -> Ending {
    match to {
        Site::FinalNorm => Ending::FinalNorm,
        Site::Logits | Site::Argmax => Ending::AllLogits,
        _ => Ending::Layers,
    }
}
