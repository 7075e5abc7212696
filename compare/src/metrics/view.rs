//! Stored tensors as rows.

use std::ops::Range;

use layerbisect_dump::Tensor;

/// A tap's values, without padding.
#[derive(Debug, Clone)]
pub struct Rows<V> {
    pub values: V,
    /// Which rows `values` holds: all of them, or only the last.
    pub present: Range<usize>,
}

/// A stored tensor as rows. Its first stored row is `rows.start`.
#[derive(Debug, Clone)]
pub(crate) struct View {
    pub tensor: Tensor,
    pub width: usize,
    pub rows: Range<usize>,
}

impl View {
    /// A tensor of unknown width is one row, of any length, so rows are copied in pieces of this many values.
    pub const PIECE: usize = 1 << 18;

    fn elements(&self, row: usize) -> Range<usize> {
        let start = (row - self.rows.start) * self.width;
        start..start + self.width
    }

    pub fn bytes(&self, row: usize) -> &[u8] {
        self.tensor.bytes(self.elements(row))
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        self.tensor.to_f32(self.elements(row))
    }

    pub fn value(&self, row: usize, column: usize) -> Option<f32> {
        let at = self.elements(row).nth(column)?;
        self.tensor.to_f32(at..at + 1).pop()
    }

    pub fn norm(&self, row: usize) -> f64 {
        self.piece(row, 0).into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
    }

    /// Whether its values lie between 0 and 1, and are not all 0.
    pub fn is_in_unit_range(&self) -> bool {
        let values = || self.rows.clone().flat_map(|row| self.piece(row, 0));
        values().all(|value| (0.0..=1.0).contains(&value)) && values().any(|value| value > 0.0)
    }

    pub fn piece(&self, row: usize, first_column: usize) -> Vec<f32> {
        let Range { start, end } = self.elements(row);
        self.tensor.to_f32(start + first_column..end.min(start + first_column + Self::PIECE))
    }
}
