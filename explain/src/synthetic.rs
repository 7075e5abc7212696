//! A backend without a model, for testing the statistics alone. Outputs, signatures and noise are seeded random numbers.

use std::cell::{Cell, RefCell};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use layerbisect_dump::{Part, Precision, Site};
use ndarray::s;

use crate::backend::{Backend, Draw, Matrix, NearTie, Observed, Step, StepInputs};
use crate::hypothesis::{Candidate, Candidates, Hypothesis, Parameter, RowCount, Scale, Scoped, Setting};
use crate::progress::Progress;
use crate::residuals::{Replays, Residuals};
use crate::search::{Findings, Search};

pub const ROWS: usize = 48;
const WIDTH: usize = 24;

/// The size of the noise, where the outputs' is 1.
const NOISE: f32 = 0.01;

pub struct Synthetic {
    seed: u64,
    steps: Vec<Step>,
    healthy: Vec<Matrix>,
    /// Each hypothesis with its signature, which is the same in every layer and in units of the noise.
    hypotheses: Vec<(Rc<Hypothesis>, Matrix)>,
    /// What the port adds to each layer, in units of the noise.
    pub errors: Vec<Matrix>,
    /// A direction in which all rows' noise moves together, as by the rounding of a row that they all attend to.
    shared: Matrix,
    /// Empty unless the layers choose among experts.
    near_ties: Vec<NearTie>,
    pub progress: Progress,
    /// How many exact replays were of all rows.
    pub whole_replays: Cell<usize>,
    /// The rows of each other one.
    pub shorter_replays: RefCell<Vec<usize>>,
}

impl Synthetic {
    /// A healthy port, with no hypotheses yet.
    pub fn new(seed: u64, layers: usize) -> Self {
        let step = |layer| Step {
            from: Some(Site::Embed),
            to: Site::Layer(layer, Part::Out).into(),
            layers: layer..layer + 1,
            context: ROWS,
            kind: 0,
            cost: 1e6,
        };
        let steps = (0..layers).map(step).collect();
        let shared = Matrix::zeros((ROWS, WIDTH));
        let mut backend = Self {
            seed,
            steps,
            healthy: Vec::new(),
            hypotheses: Vec::new(),
            errors: Vec::new(),
            shared,
            near_ties: Vec::new(),
            progress: Progress::hidden(),
            whole_replays: Cell::new(0),
            shorter_replays: RefCell::default(),
        };
        backend.healthy = (0..layers).map(|layer| backend.random(("output", layer))).collect();
        backend.errors = (0..layers).map(|layer| backend.noise(("port", layer))).collect();
        backend
    }

    /// Values with a mean of 0 and a variance of 1. The same name gives the same ones.
    pub fn random(&self, name: impl Hash) -> Matrix {
        let mut hasher = DefaultHasher::new();
        (self.seed, name).hash(&mut hasher);
        let mut random = fastrand::Rng::with_seed(hasher.finish());
        Matrix::from_shape_simple_fn((ROWS, WIDTH), || 2.0 * (random.f32() + random.f32() + random.f32() - 1.5))
    }

    /// As with rounded weights, a part of it is the same in every row.
    fn noise(&self, name: impl Hash + Copy) -> Matrix {
        self.random(name) * 0.95
            + &self.random(("shared", name)).row(0) * 0.3
            + &self.shared * self.random(("along", name))[[0, 0]]
    }

    /// Gives the port and the draws noise in this direction too.
    pub fn share_noise(&mut self, direction: Matrix) {
        self.shared = direction;
        self.errors = (0..self.steps.len()).map(|layer| self.noise(("port", layer))).collect();
    }

    /// Adds a hypothesis, and gives it as a candidate in all layers.
    pub fn add(&mut self, signature: Matrix) -> Candidate {
        self.add_with(Parameter::None, signature)
    }

    /// The same for one that is tried only where no other fits closely.
    pub fn add_rare(&mut self, signature: Matrix) {
        self.add(signature);
        let (hypothesis, _) = self.hypotheses.last_mut().expect("it was just added");
        Rc::get_mut(hypothesis).expect("no candidate holds it").traits.is_rare = true;
    }

    /// The same for a hypothesis whose signature is multiplied by the logarithm of its value.
    pub fn add_scale(&mut self, usual: f64, signature: Matrix) -> Candidate {
        let scale = Scale { healthy: Some(1.0), usual: vec![usual], range: [1e-3, 1e3] };
        self.add_with(Parameter::Scale(scale), signature).at_number(usual)
    }

    /// The same for one whose value is the row at which its signature starts.
    pub fn add_window(&mut self, signature: Matrix) -> Candidate {
        self.add_with(Parameter::Rows(RowCount { is_period: false, spares_earlier_rows: true }), signature)
    }

    /// Hypotheses that the port doesn't have, from far under the noise to far above it. Every tenth has a value.
    pub fn add_decoys(&mut self, count: usize) {
        for index in 0..count {
            let size = 0.01 * 1000_f32.powf(index as f32 / count as f32);
            let signature = self.noise(("decoy", index)) * size;
            _ = if index % 10 == 0 { self.add_scale(2.0, signature) } else { self.add(signature) };
        }
    }

    fn add_with(&mut self, parameter: Parameter, signature: Matrix) -> Candidate {
        let hypothesis =
            Rc::new(Hypothesis { key: self.hypotheses.len().to_string(), parameter, ..Hypothesis::default() });
        self.hypotheses.push((hypothesis.clone(), signature));
        Candidate::new(hypothesis, Setting::default(), Some((0..self.steps.len()).collect()))
    }

    /// Gives the port this error in these layers.
    pub fn plant(&mut self, error: &Matrix, layers: impl IntoIterator<Item = usize>) {
        layers.into_iter().for_each(|layer| self.errors[layer] += error);
    }

    /// Gives every row this margin, and returns what flipping the first `count` adds. At 4 bits that is as little as here.
    pub fn tip_near_ties(&mut self, count: usize, margin: f32) -> Matrix {
        const FLIP: f32 = 2.0;
        self.near_ties = vec![NearTie { margin, flip_error: FLIP * NOISE * (WIDTH as f32).sqrt() }; ROWS];
        self.random("flips") * Matrix::from_shape_fn((ROWS, 1), |(row, _)| if row < count { FLIP } else { 0.0 })
    }

    /// Makes the steps worth a search on their first rows.
    pub fn make_costly(&mut self) {
        self.steps.iter_mut().for_each(|step| step.cost = 1e10);
    }

    pub fn make_decoding(&mut self) {
        self.steps.iter_mut().for_each(|step| step.to.decode = true);
    }

    fn exact(&self, step: usize, mistakes: &Candidates) -> Option<Matrix> {
        let mut output = self.healthy[step].clone();
        for mistake in &mistakes.0 {
            let is_scaled = matches!(mistake.parameter(), Parameter::Scale(_));
            let size = if is_scaled { mistake.setting.number.ln() as f32 } else { 1.0 };
            let (signature, rows) =
                (&self.hypotheses[mistake.key().parse::<usize>().ok()?].1, s![mistake.spared_rows().min(ROWS).., ..]);
            output.slice_mut(rows).scaled_add(NOISE * size, &signature.slice(rows));
        }
        Some(output)
    }

    pub fn residuals(&self) -> Residuals<'_> {
        Residuals::new(Rc::new(Replays::new(self, &self.progress)), Precision::Bf16)
    }

    pub fn search(&self) -> Findings {
        Search::new(&self.residuals(), false).run(&Vec::from_iter(0..self.steps.len()))
    }
}

impl Backend for Synthetic {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn observed(&self, step: usize) -> Option<Observed> {
        Some(Observed::Floats { rows: &self.errors[step] * NOISE + &self.healthy[step], first_row: 0 })
    }

    fn hypotheses(&self, step: usize) -> Vec<Scoped> {
        let scoped = |(hypothesis, _): &(Rc<Hypothesis>, _)| Scoped {
            hypothesis: hypothesis.clone(),
            layers: Some([step].into()),
        };
        self.hypotheses.iter().map(scoped).collect()
    }

    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix> {
        let mut output = self.exact(step, mistakes)?;
        self.whole_replays.update(|count| count + usize::from(noise.is_none()));
        if let Some(draw) = noise {
            output.scaled_add(NOISE, &self.noise(("draw", step, draw.index)));
        }
        Some(output)
    }

    fn replay_first_rows(
        &self,
        step: usize,
        mistakes: &Candidates,
        noise: Option<Draw>,
        rows: usize,
    ) -> Option<Matrix> {
        self.shorter_replays.borrow_mut().push(rows);
        let all = if noise.is_some() { self.replay(step, mistakes, noise) } else { self.exact(step, mistakes) };
        Some(all?.slice(s![..rows, ..]).to_owned())
    }

    fn near_ties(&self, _: usize, _: &Candidates, _: Draw) -> Option<Vec<NearTie>> {
        Some(self.near_ties.clone())
    }

    fn inputs(&self, _: usize) -> StepInputs {
        StepInputs::default()
    }
}
