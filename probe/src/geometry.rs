//! Sizes of pictures and grids, always rows first.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub height: i64,
    pub width: i64,
}

impl Size {
    pub const fn new(height: i64, width: i64) -> Self {
        Self { height, width }
    }

    pub const fn square(side: i64) -> Self {
        Self::new(side, side)
    }

    pub fn area(self) -> i64 {
        self.height * self.width
    }

    pub fn transposed(self) -> Self {
        Self::new(self.width, self.height)
    }

    /// Width over height.
    pub fn ratio(self) -> f64 {
        self.width as f64 / self.height as f64
    }

    pub fn map(self, edge: impl Fn(i64) -> i64) -> Self {
        Self::new(edge(self.height), edge(self.width))
    }

    /// This size repeated over a grid.
    pub fn times(self, grid: Size) -> Self {
        Self::new(self.height * grid.height, self.width * grid.width)
    }

    /// The (row, column) of every cell: square blocks of `side` in reading order, and so within each block.
    pub fn cells(self, side: i64) -> impl Iterator<Item = (i64, i64)> {
        let blocks_across = self.width / side;
        (0..self.area()).map(move |index| {
            let (block, within) = (index / (side * side), index % (side * side));
            (block / blocks_across * side + within / side, block % blocks_across * side + within % side)
        })
    }
}

/// The nearest multiple of `unit`, with ties to even as Python rounds them.
pub fn nearest_multiple(length: f64, unit: i64) -> i64 {
    (length / unit as f64).round_ties_even() as i64 * unit
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_go_block_by_block() {
        let cells: Vec<_> = Size::new(2, 4).cells(2).collect();
        assert_eq!(cells, [(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (0, 3), (1, 2), (1, 3)]);
    }

    #[test]
    fn ties_round_to_even() {
        assert_eq!([28.0, 84.0, 140.0].map(|length| nearest_multiple(length, 56)), [0, 112, 112]);
    }
}
