//! Runs one step on the port's own input, so that no error is carried in from before.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use layerbisect_dump::{Part, Precision, Site};
use tch::Tensor;

use super::evidence::summarise_logits;
use super::port::Port;
use super::step::Step;
use crate::faults::{Edit, Faults, Injection};
use crate::inputs::Position;
use crate::layers::Taps;
use crate::models::Model;
use crate::rounding::Rounding;
use crate::run::{Ending, Prompt, Sequence, TextRun};
use crate::tensors::{row_count, take_rows};

/// Results are forgotten once they hold this many values.
const MEMO_VALUES: usize = 128 << 20;

/// `None` is exact arithmetic; otherwise a precision, and which draw of its noise.
pub type Draw = Option<(Precision, usize)>;

pub struct Replayer<'a> {
    pub port: &'a Port<'a>,
    scenes: RefCell<HashMap<String, Rc<Scene>>>,
    memo: RefCell<HashMap<String, Option<Tensor>>>,
    memo_values: Cell<usize>,
    /// The operations spent so far.
    pub spent: Cell<f64>,
}

/// The prompt and positions that go with one way of cutting the pictures.
pub struct Scene {
    pub prompt: Prompt,
    pub has_pictures: bool,
    pub positions: Option<Vec<Position>>,
}

impl<'a> Replayer<'a> {
    pub fn new(port: &'a Port<'a>) -> Self {
        Self {
            port,
            scenes: RefCell::default(),
            memo: RefCell::default(),
            memo_values: Cell::new(0),
            spent: Cell::new(0.0),
        }
    }

    pub fn scene(&self, faults: &Faults) -> Rc<Scene> {
        let (port, faults) = (self.port, faults.those(shapes_pictures));
        let make = || {
            let prompt = port.prompt_with(&faults);
            let positions = port.own_positions().map(<[_]>::to_vec).or_else(|| port.expected_positions(&faults));
            Rc::new(Scene {
                has_pictures: prompt.is_some(),
                prompt: prompt.unwrap_or_else(|| port.bare_prompt()),
                positions,
            })
        };
        self.scenes.borrow_mut().entry(faults.to_string()).or_insert_with(make).clone()
    }

    /// The step's output with these faults. `None` if the dumps lack something that it needs.
    pub fn run(&self, step: &Step, faults: &Faults, draw: Draw) -> Option<Tensor> {
        let faults = self.acting_in(step, faults);
        let key = format!("{} {faults} {draw:?}", step.to);
        if let Some(known) = self.memo.borrow().get(&key) {
            return known.as_ref().map(Tensor::shallow_clone);
        }
        let output =
            if step.is_text() { self.run_text(step, &faults, draw) } else { self.run_tower(step, &faults, draw) };
        self.spent.update(|spent| spent + step.cost);
        self.memo_values.update(|values| values + output.as_ref().map_or(0, Tensor::numel));
        if self.memo_values.get() > MEMO_VALUES {
            self.memo.borrow_mut().clear();
            self.memo_values.set(0);
        }
        self.memo.borrow_mut().insert(key, output.as_ref().map(Tensor::shallow_clone));
        output
    }

    /// The faults cut down to the step's own layers, so that equal replays are recognised.
    fn acting_in(&self, step: &Step, faults: &Faults) -> Faults {
        let cut = |injection: &Injection| {
            if shapes_pictures(injection) {
                return Some(injection.clone());
            }
            let Some(layers) = &injection.layers else {
                // A fault that shows in the `positions` tap is already in the port's positions.
                let is_in_tap = matches!(injection.fault.edit, Edit::Positions(_));
                return step
                    .scope(injection.fault, &[], self.port.model)
                    .filter(|_| !is_in_tap)
                    .map(|_| injection.clone());
            };
            let scope = step.scope(injection.fault, &Vec::from_iter(layers.iter().copied()), self.port.model)?;
            let shared = &scope & layers;
            (scope.is_empty() || !shared.is_empty()).then(|| Injection { layers: Some(shared), ..injection.clone() })
        };
        Faults(faults.0.iter().filter_map(cut).collect())
    }

    /// What the step starts from, as the port had it.
    pub fn input(&self, step: &Step, faults: &Faults) -> Option<Tensor> {
        let from = step.from?;
        let (rows, _) = self.port.floats(from)?;
        match from {
            Site::Pixels => {
                let ours = self.run_pixels(self.port.model, &faults.those(shapes_pictures))?;
                (ours.numel() == rows.numel()).then(|| rows.view_as(&ours))
            }
            _ if step.to.decode => {
                let steps = self.port.floats(from.tap(true))?.0.narrow(0, 0, self.port.decode_ids.len() as i64);
                Some(Tensor::cat(&[rows, steps], 0))
            }
            _ => Some(rows),
        }
    }

    fn run_pixels(&self, model: &Model, faults: &Faults) -> Option<Tensor> {
        self.scene(faults).prompt.pixels(model, faults)
    }

    fn run_tower(&self, step: &Step, faults: &Faults, draw: Draw) -> Option<Tensor> {
        let (model, scene, rounding) = (faults.model(self.port.model), self.scene(faults), rounding(draw));
        let (tower, grids) = (&model.vision.as_ref().filter(|_| scene.has_pictures)?.tower, scene.prompt.grids());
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
            Site::Pooled => tower.project(&x, &scene.prompt.crops, rounding),
            Site::Deepstack(set) => tower.deepstack_rows(set, &x, &grids, rounding),
            _ => x,
        })
    }

    /// One of the tower's outputs: the port's own, or else a replay, or else the reference's.
    fn image_rows(&self, site: Site, step: &Step, faults: &Faults, draw: Draw) -> Option<Tensor> {
        let port = self.port;
        let replayed = || {
            let borrowed = step.borrowed.iter().find(|borrowed| borrowed.to.site == site)?;
            let is_the_references =
                borrowed.from.is_none() && draw.is_none() && self.acting_in(borrowed, faults).0.is_empty();
            is_the_references
                .then(|| port.reference_floats(site))
                .flatten()
                .or_else(|| self.run(borrowed, faults, draw))
        };
        let rows = port.floats(site).map(|(rows, _)| rows).or_else(replayed).or_else(|| port.reference_floats(site))?;
        (rows.size() == [port.model.image_rows(&port.ids).len() as i64, port.model.text.width]).then_some(rows)
    }

    /// `pooled` and the deepstack sets, as far as a text step adds them.
    fn image_inputs(&self, step: &Step, faults: &Faults, draw: Draw) -> Option<(Option<Tensor>, Vec<Tensor>)> {
        let (model, rows) = (self.port.model, |site| self.image_rows(site, step, faults, draw));
        if model.image_rows(&self.port.ids).is_empty() {
            return Some((None, Vec::new()));
        }
        // Sets of earlier layers are never added here, so any will do for them.
        let sets = step.deepstack_sets(model);
        let deepstack =
            (0..sets.end).filter(|_| !sets.is_empty()).map(|set| rows(Site::Deepstack(set.max(sets.start))));
        let pooled = if step.from.is_none() { Some(rows(Site::Pooled)?) } else { None };
        Some((pooled, deepstack.collect::<Option<_>>()?))
    }

    fn run_text(&self, step: &Step, faults: &Faults, draw: Draw) -> Option<Tensor> {
        let (port, scene) = (self.port, self.scene(faults));
        let (mut model, prompt_rows) = (faults.model(port.model), port.ids.len());
        let positions = scene.positions.as_ref()?;
        model.text.fit_length(&positions[..prompt_rows]);
        let (pooled, deepstack) = self.image_inputs(step, faults, draw)?;

        let (sequence, rounding) = (Sequence::new(&model, faults, &scene.prompt, positions), rounding(draw));
        let ids = if step.to.decode { [&port.ids[..], &port.decode_ids].concat() } else { port.ids.clone() };
        let hidden = match step.from {
            Some(_) => self.input(step, faults).filter(|x| x.size() == [ids.len() as i64, model.text.width])?,
            None => sequence.embed(&ids, pooled.as_ref(), rounding),
        };
        let mut sink = Sink::new(port, step);
        let mut run = TextRun::new(&model.text, faults, rounding, step.text_layers(&model), ending(step.to.site));
        let ran = match (step.from, step.to.site) {
            (_, Site::Embed) => sink.tap(Site::Embed, hidden).map(drop),
            (Some(Site::FinalNorm), _) => run.make_logits(&hidden, &mut sink),
            _ => {
                let prompt = sequence.prefill(take_rows(&hidden, &(0..prompt_rows)), 0, &deepstack);
                let steps = sequence.prefill(take_rows(&hidden, &(prompt_rows..ids.len())), prompt_rows, &[]);
                run.prefill(&prompt, 0, &mut sink)
                    .and_then(|()| if step.to.decode { run.extend(&steps, &mut sink) } else { Ok(()) })
            }
        };
        let output = ran.ok().map(|()| Tensor::cat(&sink.caught, 0))?;
        Some(if step.to.decode { take_rows(&output, &(prompt_rows..ids.len())) } else { output })
    }
}

/// Such a fault may change the crops' grids, which every later step depends on.
pub fn shapes_pictures(injection: &Injection) -> bool {
    matches!(injection.fault.edit, Edit::Picture(_) | Edit::Layout(_))
}

fn rounding(draw: Draw) -> Rounding {
    draw.map_or(Rounding::EXACT, |(precision, draw)| {
        tch::manual_seed(draw as i64);
        Rounding::noise(precision, draw)
    })
}

fn ending(to: Site) -> Ending {
    match to {
        Site::FinalNorm => Ending::FinalNorm,
        Site::Logits | Site::Argmax => Ending::AllLogits,
        _ => Ending::Layers,
    }
}

/// Catches the step's output, and goes on with the port's own block outputs where it dumped them.
struct Sink<'a> {
    port: &'a Port<'a>,
    to: Site,
    rows_seen: HashMap<Site, usize>,
    /// The port's token at each row, for a step that ends in `argmax`.
    choices: Vec<i64>,
    caught: Vec<Tensor>,
}

impl<'a> Sink<'a> {
    fn new(port: &'a Port<'a>, step: &Step) -> Self {
        let mut choices = vec![0; port.ids.len() + port.decode_ids.len()];
        if let Some((chosen, rows)) = port.choices(step.to.decode).filter(|_| step.to.site == Site::Argmax) {
            let first = rows.start + if step.to.decode { port.ids.len() } else { 0 };
            choices.iter_mut().skip(first).zip(chosen).for_each(|(choice, chosen)| *choice = chosen);
        }
        Self { port, to: step.to.site, rows_seen: HashMap::new(), choices, caught: Vec::new() }
    }

    fn ports_own(&self, site: Site, first: usize, like: &Tensor) -> Option<Tensor> {
        let decode_row = first.checked_sub(self.port.ids.len());
        let (all, present) = self.port.floats(site.tap(decode_row.is_some()))?;
        let first = decode_row.unwrap_or(first);
        let rows = first..first + row_count(like);
        (present.start == 0 && rows.end <= present.end)
            .then(|| take_rows(&all, &rows))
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
