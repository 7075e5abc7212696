//! Reads rope settings, which come as `rope_parameters` or as `rope_theta` beside `rope_scaling`.

use anyhow::Result;

use crate::checkpoint::Config;
use crate::layers::{RopeScaling, RopeSpec, interleaved_planes};

pub struct Defaults {
    pub theta: f64,
    /// How much of each head turns.
    pub share: f64,
    pub sections: [i64; 3],
}

pub fn read(config: &Config, head_dim: i64, context: i64, defaults: &Defaults) -> Result<RopeSpec> {
    let rope = config.section(if config.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" });
    let either = |key, default: f64| rope.or(key, config.or(key, default)?);
    let theta = either("rope_theta", defaults.theta)?;
    rope.check("rope_theta", theta > 1.0, "it must be above 1")?;
    let pairs = (head_dim as f64 * either("partial_rotary_factor", defaults.share)?) as i64 / 2;
    rope.check("partial_rotary_factor", (1..=head_dim / 2).contains(&pairs), "it must turn a part of the head")?;
    let planes = interleaved_planes(pairs, rope.or("mrope_section", defaults.sections)?);
    let trained = either("original_max_position_embeddings", context as f64)?;
    let (scaling, amplitude) = read_scaling(&rope, pairs as usize, trained, context as f64 / trained)?;
    Ok(RopeSpec { scaling, amplitude: rope.or("attention_factor", amplitude)?, ..RopeSpec::new(theta, planes) })
}

/// The scaling, and the amplitude that goes with it.
fn read_scaling(rope: &Config, pairs: usize, trained: f64, stretch: f64) -> Result<(RopeScaling, f64)> {
    let kind: String = rope.or("rope_type", rope.or("type", "default".into())?)?;
    let factor = rope.or("factor", stretch)?;
    Ok(match kind.as_str() {
        // Dynamic scaling starts only past the context length, which no prompt may pass.
        "default" | "dynamic" => (RopeScaling::None, 1.0),
        "linear" => (RopeScaling::Linear { factor }, 1.0),
        "llama3" => {
            let (low, high) = (rope.need("low_freq_factor")?, rope.need("high_freq_factor")?);
            (RopeScaling::Llama3 { factor, low, high, trained }, 1.0)
        }
        "yarn" => {
            let (fast, slow) = (rope.or("beta_fast", 32.0)?, rope.or("beta_slow", 1.0)?);
            let growth = |rate: f64| 1.0 + 0.1 * rate * factor.max(1.0).ln();
            let amplitude = match (rope.or("mscale", 0.0)?, rope.or("mscale_all_dim", 0.0)?) {
                (0.0, _) | (_, 0.0) => growth(1.0),
                (rate, all_rate) => growth(rate) / growth(all_rate),
            };
            (RopeScaling::Yarn { factor, fast, slow, trained, truncate: rope.or("truncate", true)? }, amplitude)
        }
        "longrope" => {
            let factors = |key| {
                let factors: Vec<f32> = rope.need(key)?;
                rope.check(key, factors.len() == pairs, format!("it needs {pairs} entries")).map(|()| factors)
            };
            let (short, long) = (factors("short_factor")?, factors("long_factor")?);
            let amplitude = (1.0 + factor.max(1.0).ln() / trained.ln()).sqrt();
            (RopeScaling::PerFrequency { short, long, trained: trained as i64 }, amplitude)
        }
        _ => return Err(rope.invalid("rope_type", "supported are default, linear, dynamic, llama3, yarn and longrope")),
    })
}
