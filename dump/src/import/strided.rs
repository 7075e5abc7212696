//! Tensors whose header gives strides or a byte order.

use crate::error::{Error, Result};
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Tensor};

/// A view may repeat its storage, as `expand` does with positions, up to this many elements more than it holds.
const MOST_REPEATED: usize = 1 << 22;

/// What a header claims. Nothing in it is checked yet.
pub(super) struct Stored {
    pub data: Bytes,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In elements. None means row-major.
    pub strides: Option<Vec<usize>>,
    pub big_endian: bool,
}

impl Stored {
    pub fn row_major(data: Bytes, dtype: Dtype, shape: Vec<usize>) -> Self {
        Self { data, dtype, shape, strides: None, big_endian: false }
    }

    /// Uses the bytes in place if they are little-endian and row-major, and copies them otherwise.
    pub fn into_tensor(self, origin: String) -> Result<Tensor> {
        let Some(count) = element_count(&self.shape).filter(|&count| self.holds(count)) else {
            let (shape, bytes) = (&self.shape[..self.shape.len().min(8)], self.data.len());
            return Err(Error::new(origin, format!("claims the shape {shape:?}, which its {bytes} bytes can't hold")));
        };
        let data = match self.data.slice(0, count * self.dtype.size()) {
            Some(data) if count == 0 || self.is_in_place() => data,
            _ => self
                .gather(count)
                .ok_or_else(|| Error::new(&origin, "is too large to reorder in memory; save it contiguous"))?,
        };
        Ok(Tensor { data, dtype: self.dtype, shape: Some(self.shape), origin, fp8_rounding: None })
    }

    pub fn bytes_to_copy(&self) -> usize {
        let count = element_count(&self.shape).filter(|&count| self.holds(count) && !self.is_in_place());
        count.unwrap_or(0) * self.dtype.size()
    }

    fn is_in_place(&self) -> bool {
        self.is_row_major() && !self.big_endian
    }

    fn holds(&self, count: usize) -> bool {
        let stored = self.data.len() / self.dtype.size();
        let Some(strides) = self.strides.as_ref().filter(|_| count > 0) else { return count <= stored };
        let mut steps = self.shape.iter().zip(strides);
        let last = steps.try_fold(0usize, |last, (axis, stride)| last.checked_add((axis - 1).checked_mul(*stride)?));
        strides.len() == self.shape.len() && last.is_some_and(|last| last < stored) && count <= stored + MOST_REPEATED
    }

    fn is_row_major(&self) -> bool {
        let same = |strides: &Vec<usize>| {
            let mut axes = self.shape.iter().zip(strides).zip(row_major_strides(&self.shape));
            axes.all(|((&axis, &stride), expected)| axis == 1 || stride == expected)
        };
        self.strides.as_ref().is_none_or(same)
    }

    fn gather(&self, count: usize) -> Option<Bytes> {
        let (size, data) = (self.dtype.size(), &self.data[..]);
        let strides = self.strides.clone().unwrap_or_else(|| row_major_strides(&self.shape));
        let mut out = Vec::new();
        out.try_reserve_exact(count * size).ok()?;
        for element in 0..count {
            let axes = self.shape.iter().zip(&strides).rev();
            let (_, at) =
                axes.fold((element, 0), |(rest, at), (axis, stride)| (rest / axis, at + rest % axis * stride));
            out.extend_from_slice(&data[at * size..(at + 1) * size]);
        }
        if self.big_endian {
            out.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Some(out.into())
    }
}

fn row_major_strides(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|next| shape[next..].iter().product()).collect()
}
