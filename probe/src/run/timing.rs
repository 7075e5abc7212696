//! Where a request's time goes.

use std::time::{Duration, Instant};

use tch::{Device, Kind, Tensor};

#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// The template, the tokenizer and the pixels.
    pub preprocess: Duration,
    pub tower: Duration,
    pub prefill: Duration,
    pub decode: Duration,
}

impl Timing {
    pub fn to_first_token(self) -> Duration {
        self.preprocess + self.tower + self.prefill
    }
}

pub struct Stopwatch {
    device: Device,
    lap_start: Instant,
}

impl Stopwatch {
    pub fn start(device: Device) -> Self {
        Self { device, lap_start: Instant::now() }
    }

    /// The time since the last lap, once the device has done all that it was given.
    pub fn lap(&mut self) -> Duration {
        _ = Tensor::zeros([1], (Kind::Float, self.device)).to_device(Device::Cpu);
        std::mem::replace(&mut self.lap_start, Instant::now()).elapsed()
    }
}
