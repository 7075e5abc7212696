//! A tensor in its stored type, used in place.

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use memmap2::Mmap;
use ndarray::{ArrayD, ArrayViewD};
use rustix::fs::{Mode, OFlags};

use crate::error::{Error, InFile, Result};

/// The element types that can be read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    F16,
    Bf16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
}

impl Dtype {
    /// The types that a file name may end in.
    pub const SUFFIXES: [Dtype; 6] = [Self::F32, Self::F16, Self::Bf16, Self::F64, Self::I32, Self::I64];

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::Bf16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    pub(crate) fn is_integer(self) -> bool {
        !matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    pub(crate) fn from_suffix(suffix: &str) -> Option<Self> {
        Self::from_name(suffix).filter(|dtype| Self::SUFFIXES.contains(dtype))
    }

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        let others = [Self::I8, Self::I16, Self::U8, Self::U16, Self::U32, Self::U64];
        Self::SUFFIXES.into_iter().chain(others).find(|dtype| dtype.to_string() == name)
    }

    /// One little-endian element. Ids and positions are far below 2^53, so nothing that matters is rounded.
    fn decode(self, bytes: &[u8]) -> f64 {
        use bytemuck::pod_read_unaligned as read;
        match self {
            Self::F16 => f16::from_bits(read(bytes)).to_f64(),
            Self::Bf16 => bf16::from_bits(read(bytes)).to_f64(),
            Self::F32 => read::<f32>(bytes).into(),
            Self::F64 => read(bytes),
            Self::I8 => read::<i8>(bytes).into(),
            Self::I16 => read::<i16>(bytes).into(),
            Self::I32 => read::<i32>(bytes).into(),
            Self::I64 => read::<i64>(bytes) as f64,
            Self::U8 => bytes[0].into(),
            Self::U16 => read::<u16>(bytes).into(),
            Self::U32 => read::<u32>(bytes).into(),
            Self::U64 => read::<u64>(bytes) as f64,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A shared slice of a mapped file, or of bytes that had to be unpacked or reordered.
#[derive(Clone)]
pub(crate) struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    /// Maps a regular file. Anything else is refused without blocking, a FIFO included.
    pub fn map(path: &Path) -> Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = std::fs::File::from(rustix::fs::open(path, flags, Mode::empty()).in_file(path)?);
        if !file.metadata().in_file(path)?.is_file() {
            return Err(Error::new(path, "is not a regular file; save the data to a file first"));
        }
        // SAFETY: writers unlink an earlier dump's files and never rewrite them, so a mapping keeps its bytes.
        let map = unsafe { Mmap::map(&file) }.in_file(path)?;
        Ok(Self { range: 0..map.len(), owner: Arc::new(map) })
    }

    /// `len` bytes from `start`, if they are all there.
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|&end| end <= self.len())?;
        Some(Self { owner: self.owner.clone(), range: self.range.start + start..self.range.start + end })
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(bytes) }
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

/// Little-endian, row-major elements. Clones share them.
#[derive(Clone)]
pub struct Tensor {
    pub(crate) data: Bytes,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Option<Vec<usize>>,
    pub(crate) origin: String,
    pub(crate) fp8_rounding: Option<f64>,
}

impl Tensor {
    /// A headerless tensor.
    pub(crate) fn bare(data: Bytes, dtype: Dtype, origin: String) -> Result<Self> {
        if !data.len().is_multiple_of(dtype.size()) {
            let problem = format!("{} bytes are not a whole number of {dtype} values; is it cut short?", data.len());
            return Err(Error::new(origin, problem));
        }
        Ok(Self { data, dtype, shape: None, origin, fp8_rounding: None })
    }

    pub(crate) fn of_integers(values: &[i64], origin: String) -> Self {
        let data = bytemuck::cast_slice(values).to_vec().into();
        Self { data, dtype: Dtype::I64, shape: None, origin, fp8_rounding: None }
    }

    /// Ids and positions are below 2^24, so an f32 holds them.
    pub(crate) fn of_array(values: ArrayViewD<f32>, is_integer: bool, origin: String) -> Self {
        let shape = Some(values.shape().to_vec());
        if is_integer {
            let integers: Vec<i64> = values.iter().map(|&value| value as i64).collect();
            return Self { shape, ..Self::of_integers(&integers, origin) };
        }
        let data: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { data: data.into(), dtype: Dtype::F32, shape, origin, fp8_rounding: None }
    }

    pub(crate) fn to_array(&self) -> ArrayD<f32> {
        let shape = self.shape.clone().unwrap_or(vec![self.len()]);
        ArrayD::from_shape_vec(shape, self.to_f32(0..self.len()))
            .expect("a tensor has as many values as its shape says")
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// For a tensor that was saved as 8-bit floats and is read as bf16: the relative error that saving gave a row.
    pub fn fp8_rounding(&self) -> Option<f64> {
        self.fp8_rounding
    }

    /// The shape, where the file or the manifest states one.
    pub fn shape(&self) -> Option<&[usize]> {
        self.shape.as_deref()
    }

    /// The file, and the entry if it is an archive, for messages.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.data.len() / self.dtype.size()
    }

    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    /// The stored bytes of some elements. They need not be aligned.
    pub fn bytes(&self, elements: Range<usize>) -> &[u8] {
        &self.data[elements.start * self.dtype.size()..elements.end * self.dtype.size()]
    }

    pub fn to_f32(&self, elements: Range<usize>) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => self.bytes(elements).as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Dtype::F16 => Vec::from_iter(self.halves(elements).map(f16::from_le_bytes)).to_f32_vec(),
            Dtype::Bf16 => self.halves(elements).map(|bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
            _ => self.values(elements).map(|value| value as f32).collect(),
        }
    }

    /// All elements as integers. Floats are truncated.
    pub fn to_i64(&self) -> Vec<i64> {
        self.values(0..self.len()).map(|value| value as i64).collect()
    }

    /// The same bytes read as another type, with no shape.
    pub fn retyped(&self, dtype: Dtype) -> Option<Self> {
        Self::bare(self.data.clone(), dtype, self.origin.clone()).ok()
    }

    fn halves(&self, elements: Range<usize>) -> impl Iterator<Item = [u8; 2]> {
        self.bytes(elements).as_chunks().0.iter().copied()
    }

    fn values(&self, elements: Range<usize>) -> impl Iterator<Item = f64> {
        self.bytes(elements).chunks_exact(self.dtype.size()).map(|bytes| self.dtype.decode(bytes))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({} {} values, shape {:?})", self.origin, self.len(), self.dtype, self.shape)
    }
}

/// The number of elements in `shape`, unless it has absurdly many axes or any product of them overflows.
pub(crate) fn element_count(shape: &[usize]) -> Option<usize> {
    const MOST_AXES: usize = 16;
    let bound = shape.iter().try_fold(1usize, |count, &axis| count.checked_mul(axis.max(1)));
    (bound.is_some() && shape.len() <= MOST_AXES).then(|| shape.iter().product())
}
