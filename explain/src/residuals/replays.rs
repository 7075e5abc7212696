//! A backend whose replays are remembered.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use indexmap::IndexMap;
use layerbisect_dump::{Precision, Site};

use super::{norm, quantile};
use crate::backend::{Backend, Draw, Matrix, NearTie, Observed, Step};
use crate::budget;
use crate::hypothesis::{Candidate, Candidates, Scoped};
use crate::progress::Progress;

/// f32's noise is drawn as bf16's and shrunk by this, to about the worst that two f32 programs differ by.
const F32_SHARE: f32 = 1.0 / 256.0;

/// A step, the mistakes that act in it, and the draw.
type Key = (usize, String, Option<Draw>);

type ByKey = IndexMap<String, Scoped>;

pub struct Replays<'a> {
    pub backend: &'a dyn Backend,
    pub progress: Progress,
    observed: Vec<OnceCell<Option<Rc<Observed>>>>,
    hypotheses: Vec<OnceCell<ByKey>>,
    remembered: RefCell<HashMap<Key, Option<Rc<Matrix>>>>,
    remembered_values: Cell<usize>,
    near_ties: RefCell<HashMap<Key, Rc<[NearTie]>>>,
    spent: Cell<f64>,
}

impl<'a> Replays<'a> {
    pub fn new(backend: &'a dyn Backend, progress: &Progress) -> Self {
        let steps = backend.steps();
        Self {
            backend,
            progress: progress.clone(),
            observed: steps.iter().map(|_| OnceCell::new()).collect(),
            hypotheses: steps.iter().map(|_| OnceCell::new()).collect(),
            remembered: RefCell::default(),
            remembered_values: Cell::new(0),
            near_ties: RefCell::default(),
            spent: Cell::new(0.0),
        }
    }

    pub fn step(&self, step: usize) -> &'a Step {
        &self.backend.steps()[step]
    }

    /// The operations that the replays have cost so far.
    pub fn spent(&self) -> f64 {
        self.spent.get()
    }

    pub fn observed(&self, step: usize) -> Option<&Rc<Observed>> {
        self.observed[step].get_or_init(|| self.backend.observed(step).map(Rc::new)).as_ref()
    }

    /// The port's first row with NaN or Inf in this step's output.
    pub fn first_non_finite(&self, step: usize) -> Option<usize> {
        let Observed::Floats { rows, first_row } = &**self.observed(step)? else { return None };
        rows.outer_iter().position(|row| !super::is_finite(row)).map(|row| first_row + row)
    }

    fn hypotheses_of(&self, step: usize) -> &ByKey {
        let keyed = |scoped: Scoped| (scoped.hypothesis.key.clone(), scoped);
        self.hypotheses[step].get_or_init(|| self.backend.hypotheses(step).into_iter().map(keyed).collect())
    }

    /// What can be wrong in any of these steps, each with all their layers that can have it.
    pub fn hypotheses(&self, steps: &[usize]) -> Vec<Scoped> {
        let mut all = IndexMap::new();
        for (key, scoped) in steps.iter().flat_map(|&step| self.hypotheses_of(step)) {
            let known = all.entry(key).or_insert_with(|| scoped.clone());
            if let Some(layers) = &scoped.layers {
                known.layers.get_or_insert_default().extend(layers);
            }
        }
        all.into_values().collect()
    }

    /// The layers of the step that can have this mistake, or `None` if the step can't have it at all.
    pub fn scope(&self, step: usize, candidate: &Candidate) -> Option<BTreeSet<usize>> {
        if self.has_it_as_a_peer_does(step, candidate.key()) {
            return Some(self.step(step).layers.clone().collect());
        }
        let Step { from, layers, .. } = self.step(step);
        let is_after_layers = layers.is_empty() && from.is_some_and(Site::is_per_token);
        if is_after_layers && candidate.layers.is_some() && self.backend.derives_hypotheses() {
            return None; // which spares listing them
        }
        let scoped = self.hypotheses_of(step).get(candidate.key())?;
        Some(scoped.layers.clone().unwrap_or_default())
    }

    /// Listing a step's hypotheses can take many replays. That is spared for one layer where another of its kind has
    /// shown that the mistake acts within the layer.
    fn has_it_as_a_peer_does(&self, step: usize, key: &str) -> bool {
        let own = self.step(step);
        let shows_it = |(peer, listed): (&Step, &OnceCell<ByKey>)| {
            let layers = listed.get().and_then(|listed| listed.get(key)?.layers.as_ref());
            (peer.kind, peer.to.decode) == (own.kind, own.to.decode)
                && layers.is_some_and(|layers| layers.iter().copied().eq(peer.layers.clone()) && layers.len() == 1)
        };
        self.backend.derives_hypotheses()
            && !budget::is_cheap(own)
            && own.layers.len() == 1
            && self.hypotheses[step].get().is_none()
            && self.backend.steps().iter().zip(&self.hypotheses).any(shows_it)
    }

    /// The mistakes cut down to the step's own layers, so that equal replays are recognised.
    pub fn acting_in(&self, step: usize, mistakes: &Candidates) -> Candidates {
        let cut = |candidate: &Candidate| {
            if candidate.hypothesis.traits.reaches_later_steps {
                return Some(candidate.clone());
            }
            if self.step(step).is_text() && candidate.spared_rows() >= self.step(step).context.max(1) {
                return None;
            }
            let scope = self.scope(step, candidate)?;
            let shared = candidate.layers.as_ref().map(|layers| &scope & layers);
            let misses_the_step = !scope.is_empty() && shared.as_ref().is_some_and(BTreeSet::is_empty);
            (!misses_the_step).then(|| candidate.in_layers(shared))
        };
        Candidates(mistakes.0.iter().filter_map(cut).collect())
    }

    /// The step's output in f32.
    pub fn exact(&self, step: usize, mistakes: &Candidates) -> Option<Rc<Matrix>> {
        let mistakes = self.acting_in(step, mistakes);
        self.remember((step, mistakes.to_string(), None), || self.backend.replay(step, &mistakes, None))
    }

    /// What one draw of rounding adds to the step's output.
    pub fn noise(&self, step: usize, mistakes: &Candidates, draw: Draw) -> Option<Rc<Matrix>> {
        let mistakes = self.acting_in(step, mistakes);
        let (drawn, share) = self.stand_in(step, draw);
        self.remember((step, mistakes.to_string(), Some(draw)), || {
            let exact = self.exact(step, &mistakes)?;
            let mut noise =
                self.backend.replay(step, &mistakes, Some(drawn)).filter(|noisy| noisy.dim() == exact.dim())?;
            noise.zip_mut_with(&exact, |noisy, exact| *noisy = (*noisy - exact) * share);
            Some(noise)
        })
    }

    /// Stands in for a draw on the healthy step, at the cost of its first `rows`. The others get the noise of a typical
    /// one of those, which is the least that any row is allowed.
    pub fn noise_from_first_rows(&self, step: usize, draw: Draw, rows: usize) -> Option<Rc<Matrix>> {
        let (drawn, share) = self.stand_in(step, draw);
        self.remember((step, format!("{rows} rows"), Some(draw)), || {
            let whole = self.exact(step, Candidates::HEALTHY)?;
            let replay = |draw| self.backend.replay_first_rows(step, Candidates::HEALTHY, draw, rows);
            Some(extended(&((replay(Some(drawn))? - replay(None)?) * share), &whole))
        })
    }

    /// Empty for a step that makes no choices.
    pub fn near_ties(&self, step: usize, mistakes: &Candidates, precision: Precision) -> Rc<[NearTie]> {
        let (mistakes, draw) = (self.acting_in(step, mistakes), Draw { precision, index: 0 });
        let (drawn, share) = self.stand_in(step, draw);
        let measure = || {
            let ties = self.backend.near_ties(step, &mistakes, drawn).unwrap_or_default();
            ties.into_iter().map(|tie| NearTie { margin: tie.margin / share, ..tie }).collect()
        };
        self.near_ties.borrow_mut().entry((step, mistakes.to_string(), Some(draw))).or_insert_with(measure).clone()
    }

    /// The draw that the backend is asked for, and the share of its noise that counts.
    fn stand_in(&self, step: usize, draw: Draw) -> (Draw, f32) {
        // The noise of pixels is that of decoders and resizers, whatever the precision.
        match draw.precision == Precision::F32 && self.step(step).to.site != Site::Pixels {
            true => (Draw { precision: Precision::Bf16, ..draw }, F32_SHARE),
            false => (draw, 1.0),
        }
    }

    fn remember(&self, key: Key, replay: impl FnOnce() -> Option<Matrix>) -> Option<Rc<Matrix>> {
        if let Some(known) = self.remembered.borrow().get(&key) {
            return known.clone();
        }
        let output = replay().map(Rc::new);
        self.spent.update(|spent| spent + self.step(key.0).cost);
        self.remembered_values.update(|values| values + output.as_ref().map_or(0, |output| output.len()));
        if self.remembered_values.get() > budget::REMEMBERED_VALUES {
            self.remembered.borrow_mut().clear();
            self.remembered_values.set(0);
        }
        self.remembered.borrow_mut().insert(key, output.clone());
        output
    }
}

/// The noise of the `first` rows for each row of `output`. Later ones repeat it, so that what all rows share stays shared.
fn extended(first: &Matrix, output: &Matrix) -> Matrix {
    let shares = first.outer_iter().zip(output.outer_iter()).map(|(noise, row)| norm(noise) / norm(row));
    let typical = quantile(&shares.collect::<Vec<_>>(), 0.5) as f32;
    let mut all = Matrix::zeros(output.dim());
    for (row, mut noise) in all.outer_iter_mut().enumerate() {
        let drawn = first.row(row % first.nrows());
        let scale = if row < first.nrows() { 1.0 } else { typical * norm(output.row(row)) / norm(drawn) };
        noise.scaled_add(if scale.is_finite() { scale } else { 0.0 }, &drawn);
    }
    all
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    #[test]
    fn later_rows_get_the_typical_share_of_noise() {
        let first = array![[5.0, 0.0], [0.0, 0.25], [0.25, 0.0]];
        let output = array![[10.0, 0.0], [1.0, 0.0], [1.0, 0.0], [20.0, 0.0], [30.0, 40.0]];
        let all = super::extended(&first, &output);
        assert_eq!(all, array![[5.0, 0.0], [0.0, 0.25], [0.25, 0.0], [5.0, 0.0], [0.0, 12.5]]);
    }
}
