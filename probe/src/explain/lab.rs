//! Puts replays and evidence together: the measurements that a diagnosis is made of.

use std::cell::OnceCell;
use std::collections::{BTreeSet, HashMap};

use layerbisect_dump::{Precision, Site};
use tch::Tensor;

use super::evidence::{Choices, Contrast, Evidence, Remainder, Replay, Rows, quantile};
use super::replay::Replayer;
use super::step::Step;
use crate::faults::{self, Fault, Faults};
use crate::models::Model;
use crate::tensors::row_count;

/// f32's noise is drawn as bf16's and shrunk by this, to about the worst that two f32 programs differ by.
const F32_SHARE: f64 = 1.0 / 256.0;

/// A contrast gets as many draws of noise as fit in this many operations, within [`DRAWS`].
const DRAWING_COST: f64 = 4e9;
const DRAWS: [usize; 2] = [2, 6];

/// Steps are named by their index.
pub struct Lab<'a> {
    pub replayer: &'a Replayer<'a>,
    pub steps: &'a [Step],
    pub precision: Precision,
    /// Faults in how pictures are cut, which the ids have shown. Every replay has them.
    given: &'a Faults,
    evidence: Vec<OnceCell<Option<Box<dyn Evidence>>>>,
    /// The faults that the model can have, each with the layers that can have it.
    possible: HashMap<&'static str, Vec<usize>>,
}

impl<'a> Lab<'a> {
    pub fn new(replayer: &'a Replayer<'a>, steps: &'a [Step], given: &'a Faults, precision: Precision) -> Self {
        let model = replayer.port.model;
        let possible =
            faults::all().filter(|fault| fault.applies_to(model)).map(|fault| (fault.id, fault.layers_in(model)));
        let evidence = steps.iter().map(|_| OnceCell::new()).collect();
        Self { replayer, steps, precision, given, evidence, possible: possible.collect() }
    }

    pub fn model(&self) -> &Model {
        self.replayer.port.model
    }

    /// `None` if the fault can be in none of the steps, or else the layers of theirs that can have it.
    pub fn scope(&self, panel: &[usize], fault: &Fault) -> Option<BTreeSet<usize>> {
        let possible = self.possible.get(fault.id)?;
        panel
            .iter()
            .filter_map(|&step| self.steps[step].scope(fault, possible, self.model()))
            .reduce(|all, more| &all | &more)
    }

    pub fn cost(&self, panel: &[usize]) -> f64 {
        panel.iter().map(|&step| self.steps[step].cost).sum()
    }

    /// The step's output in f32, in the shape of [`Self::ours`].
    pub fn exact(&self, step: usize, faults: &Faults) -> Option<Tensor> {
        let output = self.replayer.run(&self.steps[step], &self.given.and(faults), None)?;
        Some(self.as_rows(step, output))
    }

    /// The port's output of a step that ends in a float tap, and the first row of it.
    pub fn ours(&self, step: usize) -> Option<(Tensor, usize)> {
        let (ours, present) = self.replayer.port.floats(self.steps[step].to)?;
        let healthy = self.replayer.run(&self.steps[step], self.given, None)?;
        if self.steps[step].to.site == Site::Pixels {
            return (ours.numel() == healthy.numel()).then(|| (self.as_rows(step, ours.view_as(&healthy)), 0));
        }
        let rows = row_count(&ours).min(row_count(&healthy).checked_sub(present.start)?);
        let fits = ours.size()[1] == healthy.size()[1]
            && (self.steps[step].is_text() || row_count(&ours) == row_count(&healthy));
        (fits && rows > 0).then(|| (ours.narrow(0, 0, rows as i64), present.start))
    }

    /// Pixels are judged patch by patch.
    fn as_rows(&self, step: usize, output: Tensor) -> Tensor {
        match &self.model().vision {
            Some(vision) if self.steps[step].to.site == Site::Pixels => vision.tower.packing.patches(&output),
            _ => output,
        }
    }

    /// The error of merely storing a value, relative to it.
    fn grain(&self, step: usize) -> f64 {
        match if self.steps[step].is_text() { self.precision } else { self.precision.min(Precision::Bf16) } {
            Precision::F32 => 1e-5,
            Precision::F16 => 3e-4,
            Precision::Bf16 | Precision::Q8 | Precision::Q4 => 1.6e-3,
        }
    }

    pub fn replay(&self, step: usize, faults: &Faults, draws: usize) -> Option<Replay> {
        let exact = self.exact(step, faults)?;
        let noisy = (0..draws).map(|draw| self.noisy(step, faults, draw, &exact)).collect::<Option<_>>()?;
        Some(Replay { exact, noisy })
    }

    fn noisy(&self, step: usize, faults: &Faults, draw: usize, exact: &Tensor) -> Option<Tensor> {
        if self.steps[step].to.site == Site::Pixels {
            // Correct decoders and resizers differ by a grey level here and there.
            tch::manual_seed(draw as i64);
            return Some(exact + (exact.rand_like() - 0.5) * 2.0 * self.model().vision.as_ref()?.pixels.grey_level());
        }
        let run = |precision| self.replayer.run(&self.steps[step], &self.given.and(faults), Some((precision, draw)));
        match self.precision {
            Precision::F32 => Some(exact.lerp(&run(Precision::Bf16)?, F32_SHARE)),
            precision => run(precision),
        }
    }

    fn draws(&self, step: usize) -> usize {
        ((DRAWING_COST / self.steps[step].cost) as usize).clamp(DRAWS[0], DRAWS[1])
    }

    /// Judging rows takes fewer draws than projecting on a signature does.
    fn draws_for_rows(&self, step: usize) -> usize {
        self.draws(step).div_ceil(3)
    }

    pub fn rows_evidence(&self, step: usize) -> Option<Rows> {
        let (ours, first) = self.ours(step)?;
        let healthy = self.replay(step, &Faults::default(), self.draws_for_rows(step))?;
        Some(Rows::new(&ours, first..first + row_count(&ours), &healthy, self.grain(step)))
    }

    fn evidence(&self, step: usize) -> Option<&dyn Evidence> {
        let make = || -> Option<Box<dyn Evidence>> {
            let to = self.steps[step].to;
            if to.site != Site::Argmax {
                return Some(Box::new(self.rows_evidence(step)?));
            }
            let healthy = self.replay(step, &Faults::default(), self.draws(step))?;
            let (_, rows) = self.replayer.port.choices(to.decode)?;
            let rows = rows.start..rows.end.min(row_count(&healthy.exact));
            (!rows.is_empty()).then(|| Box::new(Choices::new(rows, &healthy, self.grain(step))) as _)
        };
        self.evidence[step].get_or_init(make).as_deref()
    }

    /// Whether the dumps hold all that a replay of the step needs.
    pub fn can_replay(&self, step: usize) -> bool {
        self.evidence(step).is_some()
    }

    /// A replay with other faults may cut the pictures otherwise, and then fits nothing.
    fn comparable(&self, step: usize, faults: &Faults, draws: usize) -> Option<Replay> {
        // Choices are always judged by the healthy replay's noise.
        let draws = if self.steps[step].to.site == Site::Argmax { 0 } else { draws };
        let (replay, healthy) = (self.replay(step, faults, draws)?, self.exact(step, &Faults::default())?);
        (replay.exact.size() == healthy.size()).then_some(replay)
    }

    pub fn loss(&self, panel: &[usize], faults: &Faults) -> f64 {
        let loss = |&step: &usize| Some(self.evidence(step)?.loss(&self.comparable(step, faults, 0)?.exact));
        panel.iter().map(|step| loss(step).unwrap_or(f64::INFINITY)).sum()
    }

    pub fn remainder(&self, step: usize, faults: &Faults) -> Option<Remainder> {
        Some(self.evidence(step)?.remainder(&self.comparable(step, faults, self.draws_for_rows(step))?))
    }

    /// The same, but it spares the draws if the healthy replay's noise covers what is left with ease.
    pub fn quick_remainder(&self, step: usize, faults: &Faults) -> Option<Remainder> {
        let left = self.evidence(step)?.remainder(&self.with_healthy_noise(step, faults)?);
        if left.excess < 0.7 { Some(left) } else { self.remainder(step, faults) }
    }

    /// Above 1, the step's own error is more than rounding explains.
    pub fn excess(&self, step: usize, faults: &Faults) -> f64 {
        self.quick_remainder(step, faults).map_or(0.0, |left| left.excess)
    }

    /// How many times noisier these steps are than the rest of their `peers`, if there are enough of those.
    pub fn rise(&self, steps: &[usize], peers: &[usize], faults: &Faults) -> Option<f64> {
        let others = Vec::from_iter(peers.iter().copied().filter(|step| !steps.contains(step)));
        let level = |steps: &[usize]| {
            let left = steps.iter().filter_map(|&step| self.quick_remainder(step, faults));
            quantile(&left.map(|left| left.level as f32).collect::<Vec<_>>(), 0.5)
        };
        (others.len() >= 2).then(|| level(steps) / level(&others))
    }

    /// The squared error that is left in these steps; infinite if the faults make a replay impossible.
    pub fn energy(&self, steps: &[usize], faults: &Faults) -> f64 {
        // It doesn't depend on the noise, so that needs no draws of its own.
        let energy = |step: usize| Some(self.evidence(step)?.remainder(&self.with_healthy_noise(step, faults)?).energy);
        steps.iter().map(|&step| energy(step).unwrap_or(f64::INFINITY)).sum()
    }

    fn with_healthy_noise(&self, step: usize, faults: &Faults) -> Option<Replay> {
        let healthy = self.replay(step, &Faults::default(), self.draws_for_rows(step))?;
        let exact = self.comparable(step, faults, 0)?.exact;
        Some(Replay { noisy: healthy.noisy.iter().map(|noisy| noisy - &healthy.exact + &exact).collect(), exact })
    }

    /// Whether the port is nearer to the faults `with` than to `without`.
    pub fn contrast(&self, panel: &[usize], with: &Faults, without: &Faults) -> Contrast {
        let of_step =
            |&step: &usize| self.step_contrast(step, with, without, || self.comparable(step, with, self.draws(step)));
        panel.iter().filter_map(of_step).sum()
    }

    /// The same for one step and with the draws that are there anyway, which will do to say where a known fault is.
    pub fn quick_contrast(&self, step: usize, with: &Faults, without: &Faults) -> Contrast {
        self.step_contrast(step, with, without, || self.with_healthy_noise(step, with)).unwrap_or_default()
    }

    fn step_contrast(
        &self,
        step: usize,
        with: &Faults,
        without: &Faults,
        noisy: impl FnOnce() -> Option<Replay>,
    ) -> Option<Contrast> {
        let without = self.comparable(step, without, 0)?.exact;
        if self.exact(step, with)?.equal(&without) {
            return None;
        }
        Some(self.evidence(step)?.contrast(&noisy()?, &without))
    }
}
