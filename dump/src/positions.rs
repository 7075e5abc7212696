//! Engines keep positions as one, three or four planes, by plane or by row. This brings them to 3 x rows.

use ndarray::{Array2, ArrayView2, Axis, s};

use crate::Tensor;

const PLANE_COUNTS: [usize; 3] = [3, 4, 1];

#[derive(Clone, Copy)]
struct Layout {
    planes: usize,
    by_row: bool,
}

impl Tensor {
    /// Positions as the t, h and w planes of the first `rows` rows, or of all. None if no layout has that many.
    pub fn position_planes(&self, rows: Option<usize>) -> Option<Array2<i64>> {
        let values = self.to_i64();
        let mut readings: Vec<_> =
            layouts(self, &values, rows).into_iter().filter_map(|layout| read(&values, layout, rows)).collect();
        // The first of equally good readings wins, and `max_by_key` returns the last.
        readings.reverse();
        readings.into_iter().max_by_key(|planes| text_likeness(planes.view()))
    }
}

/// The layouts that the size allows. One that fits exactly comes first, and shuts out a single padded plane: otherwise
/// a wrong h or w plane could be explained away as its padding.
fn layouts(tensor: &Tensor, values: &[i64], rows: Option<usize>) -> Vec<Layout> {
    let axes: Vec<usize> = tensor.shape().unwrap_or_default().iter().copied().filter(|&axis| axis != 1).collect();
    let stated = |layout: &Layout| match axes[..] {
        [first, last] => layout.planes == if layout.by_row { last } else { first },
        _ => true,
    };
    let all = PLANE_COUNTS.into_iter().flat_map(|planes| [false, true].map(|by_row| Layout { planes, by_row }));
    let possible = all.filter(|layout| tensor.len().is_multiple_of(layout.planes) && stated(layout));
    let (exact, mut padded): (Vec<_>, Vec<_>) = possible.partition(|layout| Some(tensor.len() / layout.planes) == rows);
    if let Some(rows) = rows.filter(|_| !exact.is_empty()) {
        padded.retain(|&layout| layout.planes > 1 && ends_in_padding(values, layout, rows));
    }
    [exact, padded].concat()
}

fn planes_of(values: &[i64], Layout { planes, by_row }: Layout) -> Option<ArrayView2<'_, i64>> {
    match by_row {
        true => ArrayView2::from_shape((values.len() / planes, planes), values).ok().map(ArrayView2::reversed_axes),
        false => ArrayView2::from_shape((planes, values.len() / planes), values).ok(),
    }
}

/// Whether each plane, past `rows`, holds one value or a count.
fn ends_in_padding(values: &[i64], layout: Layout, rows: usize) -> bool {
    let is_padding =
        |tail: &[i64]| [0, 1].iter().any(|&step| tail.windows(2).all(|two| two[1].wrapping_sub(two[0]) == step));
    planes_of(values, layout)
        .is_some_and(|all| all.rows().into_iter().all(|plane| plane.to_vec().get(rows..).is_some_and(is_padding)))
}

fn read(values: &[i64], layout: Layout, rows: Option<usize>) -> Option<Array2<i64>> {
    let all = planes_of(values, layout)?;
    let rows = Some(rows.unwrap_or(all.ncols())).filter(|&rows| rows <= all.ncols())?;
    // Any count of values is one plane with padding, so the padding has to look like it.
    if layout.planes == 1 && !ends_in_padding(values, layout, rows) {
        return None;
    }
    let all = all.slice(s![.., ..rows]);
    let picked = match layout.planes {
        1 => [0, 0, 0],
        // transformers puts a plane of row numbers first; llama.cpp puts an unused plane of zeros last.
        4 if all.row(3).iter().any(|&position| position != 0) => [1, 2, 3],
        _ => [0, 1, 2],
    };
    Some(all.select(Axis(0), &picked).as_standard_layout().into_owned())
}

/// Text counts up by one on all planes at once. Gives the length of the opening run of such rows, then their number.
fn text_likeness(planes: ArrayView2<i64>) -> (usize, usize) {
    let counts_up = |row: &usize| planes.column(*row).iter().all(|&at| at.wrapping_sub(planes[[0, row - 1]]) == 1);
    let rows = 1..planes.ncols();
    (rows.clone().take_while(counts_up).count(), rows.filter(counts_up).count())
}
