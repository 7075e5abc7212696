//! Each row's place on the t, h and w planes.

use tch::{Device, Kind, Tensor};

use super::Crop;
use crate::geometry::Size;
use crate::tensors::to_host;

pub type Position = [i64; 3];

#[derive(Debug, Clone, PartialEq)]
pub enum PositionScheme {
    /// Every row counts up, on three equal planes.
    Count,
    /// Qwen: a picture's rows lie on its own grid.
    Grid,
    /// MiniCPM-V 4.7: the slices lie side by side on a canvas, over which the overview is spread. The `markers` that
    /// follow a picture's last crop still belong to the picture.
    Canvas { markers: Vec<i64> },
}

fn count_positions(from: i64, rows: usize) -> impl Iterator<Item = Position> {
    (from..).take(rows).map(|count| [count; 3])
}

/// Generated tokens go on from the largest position.
pub fn continue_positions(positions: &mut Vec<Position>, steps: usize) {
    positions.extend(count_positions(next_position(positions), steps));
}

pub fn next_position(positions: &[Position]) -> i64 {
    positions.iter().flatten().max().map_or(0, |last| last + 1)
}

impl PositionScheme {
    pub fn positions(&self, ids: &[i64], crops: &[Crop]) -> Vec<Position> {
        let mut positions = Vec::with_capacity(ids.len());
        let mut next = 0;
        for picture in crops.chunk_by(|a, b| a.picture == b.picture).filter(|_| *self != Self::Count) {
            let has_marker = matches!(self, Self::Canvas { .. });
            let first = picture[0].start.saturating_sub(has_marker.into());
            // Trailing markers may have run on into this picture's opening one.
            positions.truncate(first);
            let text_rows = first - positions.len();
            positions.extend(count_positions(next, text_rows));
            let origin = next + text_rows as i64;
            next = origin
                + match self {
                    Self::Canvas { markers } => place_on_canvas(&mut positions, origin, picture, ids, markers),
                    _ => place_on_grid(&mut positions, origin, picture[0].outputs),
                };
        }
        positions.extend(count_positions(next, ids.len() - positions.len()));
        positions
    }
}

/// Adds a picture's rows and returns how far it moves the count on.
fn place_on_grid(positions: &mut Vec<Position>, origin: i64, grid: Size) -> i64 {
    positions.extend(grid.cells(1).map(|(row, column)| [origin, origin + row, origin + column]));
    grid.height.max(grid.width)
}

/// Adds a picture's rows, from its opening marker on, and returns how far it moves the count on.
fn place_on_canvas(positions: &mut Vec<Position>, origin: i64, crops: &[Crop], ids: &[i64], markers: &[i64]) -> i64 {
    let (overview, slices) = (&crops[0], &crops[1..]);
    let canvas = slices.first().map_or(overview.outputs, |slice| slice.outputs.times(slice.slices));
    let (first, pads_end) = (positions.len(), crops[crops.len() - 1].rows().end);
    let end = pads_end + ids[pads_end..].iter().take_while(|id| markers.contains(id)).count();
    positions.resize(end, [origin; 3]);
    let mut place = |row: usize, (h, w): (i64, i64)| {
        if row < end {
            positions[row] = [origin, (origin + h).max(0), (origin + w).max(0)];
        }
    };

    place(first, (-1, -1));
    let (down, across) = (spread(overview.outputs.height, canvas.height), spread(overview.outputs.width, canvas.width));
    for (row, (h, w)) in overview.rows().zip(overview.outputs.cells(1)) {
        place(row, (down[h as usize], across[w as usize]));
    }
    place(overview.rows().end, (canvas.height, canvas.width));

    for (index, slice) in slices.iter().enumerate() {
        let (Size { height, width }, (grid_row, grid_column)) = (slice.outputs, slice.cell.unwrap_or_default());
        let (top, left) = (grid_row * height, grid_column * width);
        place(slice.start - 1, (top, left));
        for (row, (h, w)) in slice.rows().zip(slice.outputs.cells(1)) {
            place(row, (top + h, left + w));
        }
        place(slice.rows().end, (top + height - 1, left + width - 1));
        let line_breaks = slice.rows().end + 1..slices.get(index + 1).map_or(0, |next| next.start - 1);
        line_breaks.for_each(|row| place(row, (top + height - 1, canvas.width)));
    }
    canvas.height.max(canvas.width) + 1
}

/// `count` places spread evenly over `length`. From libtorch, since its f32 steps decide the ties.
fn spread(count: i64, length: i64) -> Vec<i64> {
    to_host(&Tensor::linspace(0, length - 1, count, (Kind::Float, Device::Cpu)).round())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_two_by_two_canvas() {
        let ids: Vec<i64> = "tt[pppp](pp)(pp)n(pp)(pp)ntt".bytes().map(i64::from).collect();
        let crop = |cell, outputs, start| Crop {
            picture: 0,
            cell,
            slices: Size::square(2),
            patches: outputs,
            times: vec![],
            outputs,
            start,
        };
        let mut crops = vec![crop(None, Size::square(2), 3)];
        let cells = Size::square(2).cells(1).zip([9, 13, 18, 22]);
        crops.extend(cells.map(|(cell, start)| crop(Some(cell), Size::new(1, 2), start)));
        let markers = "[]()n".bytes().map(i64::from).collect();

        let positions = PositionScheme::Canvas { markers }.positions(&ids, &crops);
        let plane = |plane: usize| positions.iter().map(|position| position[plane].to_string()).collect::<String>();
        assert_eq!(plane(0), "0122222222222222222222222278");
        assert_eq!(plane(1), "0112233422222222233333333278");
        assert_eq!(plane(2), "0112525622334455622334455278");
    }
}
