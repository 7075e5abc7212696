//! Rotary position embedding. One-dimensional, M-RoPE and a tower's axial form differ only in their spec.

use std::f64::consts::TAU;
use std::rc::Rc;

use layerbisect_dump::Precision;
use tch::{Device, Kind, Tensor};

use crate::rounding::Rounding;
use crate::tensors::{table, to_host};

#[derive(Debug, Clone, PartialEq)]
pub struct RopeSpec {
    pub theta: f64,
    /// For each frequency, the position plane (t, h or w) that it follows. Twice as many channels turn.
    pub planes: Vec<i64>,
    /// How many times the ladder of frequencies starts again: twice in a tower, for rows and then columns.
    pub ladders: usize,
    pub scaling: RopeScaling,
    /// A factor on the cosines and sines.
    pub amplitude: f64,
    pub pairing: Pairing,
    /// What the frequencies, the positions and their products are rounded to.
    pub precisions: [Precision; 3],
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pairing {
    /// Channel i turns with channel i + d/2.
    Halves,
    /// Channel 2i turns with channel 2i + 1.
    Neighbours,
}

#[derive(Debug, Clone, PartialEq)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        trained: f64,
    },
    Yarn {
        factor: f64,
        fast: f64,
        slow: f64,
        trained: f64,
        truncate: bool,
    },
    /// Longrope: `long` applies once the sequence outgrows the `trained` length.
    PerFrequency {
        short: Vec<f32>,
        long: Vec<f32>,
        trained: i64,
    },
}

impl RopeSpec {
    pub fn new(theta: f64, planes: Vec<i64>) -> Self {
        let (scaling, pairing, precisions) = (RopeScaling::None, Pairing::Halves, [Precision::F32; 3]);
        Self { theta, planes, ladders: 1, scaling, amplitude: 1.0, pairing, precisions }
    }

    /// In f32 and in transformers' order of operations: at position 10,000, one ulp here is 6e-4 radians.
    fn frequencies(&self) -> Vec<f32> {
        let width = (2 * self.planes.len() / self.ladders) as i64;
        let exponents = Tensor::arange_start_step(0, width, 2, (Kind::Float, Device::Cpu)) / width;
        let periods = Tensor::pow_scalar(self.theta, &exponents);
        let plain = periods.reciprocal();
        let blend = |factor: f64, kept: Tensor| (1.0 - &kept) * &plain / factor + kept * &plain;
        let scaled = match &self.scaling {
            RopeScaling::None => plain.shallow_clone(),
            RopeScaling::Linear { factor } => &plain / *factor,
            RopeScaling::Llama3 { factor, low, high, trained } => {
                blend(*factor, ((&plain * (trained / TAU) - *low) / (high - low)).clamp(0.0, 1.0))
            }
            RopeScaling::Yarn { factor, fast, slow, trained, truncate } => {
                let index = |turns: f64| width as f64 * (trained / (turns * TAU)).ln() / (2.0 * self.theta.ln());
                let (first, last) = (index(*fast), index(*slow));
                let (first, last) = if *truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(width as f64 - 1.0));
                let ramp = (&exponents * (width as f64 / 2.0) - first) / (last - first).max(1e-3);
                blend(*factor, 1.0 - ramp.clamp(0.0, 1.0))
            }
            RopeScaling::PerFrequency { short, .. } => (table(short, &periods) * periods).reciprocal(),
        };
        to_host::<f32>(&scaled).repeat(self.ladders)
    }
}

/// M-RoPE's plane for each of `count` frequencies: t, h and w take turns while the sections of h and w last.
pub fn interleaved_planes(count: i64, sections: [i64; 3]) -> Vec<i64> {
    (0..count).map(|index| if index / 3 < sections[index as usize % 3] { index % 3 } else { 0 }).collect()
}

#[derive(Clone)]
pub struct Rope {
    spec: Rc<RopeSpec>,
    frequencies: Rc<[f32]>,
}

/// The cosines and sines for some rows.
pub struct Rotation {
    cos: Tensor,
    sin: Tensor,
    pairing: Pairing,
}

impl Rope {
    pub fn new(spec: RopeSpec) -> Self {
        Self { frequencies: spec.frequencies().into(), spec: Rc::new(spec) }
    }

    pub fn spec(&self) -> &RopeSpec {
        &self.spec
    }

    pub fn edit(&mut self, edit: impl FnOnce(&mut RopeSpec)) {
        let mut spec = self.spec().clone();
        edit(&mut spec);
        *self = Self::new(spec);
    }

    /// Chooses between longrope's two sets of factors, for a prompt whose positions end at `length`.
    pub fn fit_length(&mut self, length: i64) {
        if let RopeScaling::PerFrequency { long, trained, .. } = self.spec.scaling.clone()
            && length > trained
        {
            self.edit(|spec| spec.scaling = RopeScaling::PerFrequency { short: long.clone(), long, trained });
        }
    }

    /// Under longrope, the decode steps that pass the trained length change to the long factors, as in transformers.
    fn frequencies_at(&self, positions: &Tensor) -> Tensor {
        let own = table(&self.frequencies, positions);
        match &self.spec.scaling {
            RopeScaling::PerFrequency { short, long, trained } if short != long => {
                let mut past = self.clone();
                past.fit_length(i64::MAX);
                own.where_self(&positions.amax(1, true).lt(*trained), &table(&past.frequencies, positions))
            }
            _ => own,
        }
    }

    /// `positions` is rows x 3.
    pub fn at(&self, positions: &Tensor, rounding: Rounding) -> Rotation {
        let [round_frequencies, round_positions, round_angles] = self.spec.precisions.map(Rounding::to);
        let frequencies = round_frequencies.value(self.frequencies_at(positions));
        let positions = positions.index_select(1, &table(&self.spec.planes, positions)).to_kind(Kind::Float);
        let angles = round_angles.value(round_positions.value(positions) * frequencies).unsqueeze(1);
        let finish = |wave: Tensor| rounding.value(wave * self.spec.amplitude);
        Rotation { cos: finish(angles.cos()), sin: finish(angles.sin()), pairing: self.spec.pairing }
    }
}

impl Rotation {
    /// Turns the first channels of each head of `x`, which is rows x heads x channels.
    pub fn apply(&self, x: &Tensor, rounding: Rounding) -> Tensor {
        let pairs = self.cos.size()[2];
        let sides = |x: &Tensor| match self.pairing {
            Pairing::Halves => (x.narrow(2, 0, pairs), x.narrow(2, pairs, pairs)),
            Pairing::Neighbours => (x.slice(2, 0, 2 * pairs, 2), x.slice(2, 1, 2 * pairs, 2)),
        };
        let turned = x.copy();
        let ((first, second), (mut new_first, mut new_second)) = (sides(x), sides(&turned));
        let scaled = |side: &Tensor, wave: &Tensor| rounding.value(side * wave);
        new_first.copy_(&(scaled(&first, &self.cos) - scaled(&second, &self.sin)));
        new_second.copy_(&(scaled(&second, &self.cos) + scaled(&first, &self.sin)));
        rounding.value(turned)
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    #[test]
    fn planes_fall_back_to_t_when_a_section_runs_out() {
        assert_eq!(interleaved_planes(8, [5, 2, 1]), [0, 1, 2, 0, 1, 0, 0, 0]);
    }

    #[test]
    fn longrope_divides_each_frequency_by_its_own_factor() {
        let scaling = RopeScaling::PerFrequency { short: vec![1.0, 2.0], long: vec![4.0, 8.0], trained: 16 };
        let mut rope = Rope::new(RopeSpec { scaling, ..RopeSpec::new(100.0, vec![0, 0]) });
        assert_relative_eq!(rope.frequencies[1], 0.05);
        rope.fit_length(17);
        assert_relative_eq!(rope.frequencies[1], 0.0125);
    }
}
