//! MiniCPM's resampler: one attention from learned queries to the patches of a crop, or of a group of frames.

use anyhow::Result;
use tch::Tensor;

use super::{Attention, AttentionSpec, LayerNorm, Linear};
use crate::geometry::Size;
use crate::rounding::Rounding;
use crate::tensors::table;
use crate::weights::{Scope, Weight};

const EPS: f64 = 1e-6;

/// A sinusoidal code that is added to the keys.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KeyCode {
    /// Of each patch's column and row.
    Place,
    /// Of each frame's time.
    Time,
}

#[derive(Clone)]
pub struct Resampler {
    queries: Weight,
    query_norm: LayerNorm,
    /// Absent where the tower is as wide as the text model.
    input: Option<Linear>,
    input_norm: LayerNorm,
    pub codes: Vec<KeyCode>,
    attention: Attention,
    output_norm: LayerNorm,
    pub output: Linear,
}

impl Resampler {
    pub const HEAD_DIM: i64 = 128;

    pub fn load(scope: &Scope, queries: i64, [inputs, width]: [i64; 2], codes: Vec<KeyCode>) -> Result<Self> {
        let norm = |name| LayerNorm::load(&scope.at(name), width, EPS);
        let fused = scope.get("attn.in_proj_weight", &[3 * width, width])?;
        let qkv = Linear::new(fused, Some(scope.get("attn.in_proj_bias", &[3 * width])?));
        let out = Linear::load(&scope.at("attn.out_proj"), width, width, true)?;
        let heads = width / Self::HEAD_DIM;
        Ok(Self {
            queries: scope.get("query", &[queries, width])?,
            query_norm: norm("ln_q")?,
            input: (inputs != width).then(|| Linear::load(&scope.at("kv_proj"), inputs, width, false)).transpose()?,
            input_norm: norm("ln_kv")?,
            codes,
            attention: Attention::new(AttentionSpec::new(heads, heads, width / heads), qkv.split(), out),
            output_norm: norm("ln_post")?,
            // Stored as inputs x outputs, unlike a linear layer's weight.
            output: Linear::new(scope.get("proj", &[width, width])?.derive(|matrix| matrix.tr()), None),
        })
    }

    /// One row for each query. `patches` holds one `grid` of rows, or one for each of the frames that have `times`.
    pub fn forward(&self, patches: &Tensor, grid: Size, times: &[i64], rounding: Rounding) -> Tensor {
        let widened = self.input.as_ref().map(|input| input.forward(patches, rounding));
        let values = self.input_norm.forward(widened.as_ref().unwrap_or(patches), rounding);
        let width = values.size()[1];
        let add_code = |keys: Tensor, code: &KeyCode| {
            let code = match code {
                KeyCode::Place => place_code(grid, width, &keys),
                KeyCode::Time if times.is_empty() => return keys,
                KeyCode::Time => sinusoid(times, width, &keys).unsqueeze(1),
            };
            rounding.value(keys + rounding.value(code))
        };
        let keys = self.codes.iter().fold(values.unflatten(0, [-1, grid.area()]), add_code).flatten(0, 1);
        let queries = self.query_norm.forward(&self.queries.values(rounding), rounding);
        let attended = self.attention.across([&queries, &keys, &values], rounding);
        self.output.forward(&self.output_norm.forward(&attended, rounding), rounding)
    }
}

/// Each patch's code: its column's, then its row's.
fn place_code(grid: Size, width: i64, beside: &Tensor) -> Tensor {
    let (rows, columns): (Vec<i64>, Vec<i64>) = grid.cells(1).unzip();
    Tensor::cat(&[columns, rows].map(|places| sinusoid(&places, width / 2, beside)), 1)
}

/// The sines of all frequencies, then the cosines. Only the rows in use are made: the whole temporal table has 1.2 GB.
fn sinusoid(places: &[i64], width: i64, beside: &Tensor) -> Tensor {
    let exponents: Vec<f32> = (0..width / 2).map(|step| step as f32 / (width / 2) as f32).collect();
    let frequencies = Tensor::pow_scalar(1e4, &table(&exponents, beside)).reciprocal();
    let angles = table(places, beside).unsqueeze(1) * frequencies;
    Tensor::cat(&[angles.sin(), angles.cos()], 1)
}

#[cfg(test)]
mod tests {
    use approx::assert_abs_diff_eq;

    use super::*;
    use crate::tensors::to_host;

    #[test]
    fn the_column_comes_before_the_row() {
        let codes = place_code(Size::new(2, 3), 8, &Tensor::from(0));
        let row_1_column_2 = [0.9093, 0.0200, -0.4161, 0.9998, 0.8415, 0.0100, 0.5403, 0.9999];
        assert_abs_diff_eq!(to_host::<f32>(&codes.get(5))[..], row_1_column_2, epsilon = 1e-4);
    }
}
