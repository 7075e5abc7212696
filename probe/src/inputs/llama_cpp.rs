//! Resizes bytes as llama.cpp does (build 9222), within a grey level. Neither way widens its filter to shrink a picture.

use tch::{Kind, Tensor};

use crate::geometry::Size;
use crate::tensors::table;

/// For overviews: linear, with the corner pixels of both pictures aligned, and rounded down.
pub fn bilinear(bytes: &Tensor, size: Size) -> Tensor {
    let batch = bytes.to_kind(Kind::Float).unsqueeze(0);
    // Keeps a flat area that f32 puts a hair below its value from dropping a level.
    const SLACK: f64 = 1e-3;
    (batch.upsample_bilinear2d([size.height, size.width], true, None, None).squeeze_dim(0) + SLACK).to_kind(Kind::Uint8)
}

/// For slices: the cubic through four neighbours, with pixel `i` at `i` and not at `i + 1/2`.
pub fn bicubic(bytes: &Tensor, size: Size) -> Tensor {
    let across = cubic_along(&bytes.to_kind(Kind::Float), 2, size.width);
    cubic_along(&across, 1, size.height).round().clamp(0.0, 255.0).to_kind(Kind::Uint8)
}

fn cubic_along(values: &Tensor, axis: usize, length: i64) -> Tensor {
    const NEIGHBOURS: [i64; 4] = [-1, 0, 1, 2];
    let from = values.size()[axis];
    let places = Vec::from_iter((0..length).map(|output| output as f32 * (from as f32 / length as f32)));
    let term = |neighbour: i64| {
        let others = NEIGHBOURS.into_iter().filter(|&other| other != neighbour);
        let weight = |place: &f32| -> f32 {
            others.clone().map(|other| (place.fract() - other as f32) / (neighbour - other) as f32).product()
        };
        let inputs = Vec::from_iter(places.iter().map(|&place| (place as i64 + neighbour).clamp(0, from - 1)));
        let weights = table(&Vec::from_iter(places.iter().map(weight)), values);
        values.index_select(axis as i64, &table(&inputs, values))
            * if axis == 1 { weights.unsqueeze(1) } else { weights }
    };
    NEIGHBOURS.into_iter().map(term).sum()
}
