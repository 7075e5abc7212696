//! NumPy's `.npy`, in any byte order, memory order and width.

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar};

use crate::error::{Error, InFile, Result};
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Tensor};

pub(crate) fn read(file: &Bytes, origin: String) -> Result<Tensor> {
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest).in_file(&origin)?;
    let unsupported = || Error::new(&origin, "is not a little-endian, row-major array of numbers");
    let DType::Plain(stored) = header.dtype() else { return Err(unsupported()) };
    let dtype = match (stored.type_char(), stored.size_field()) {
        (TypeChar::Float, 2) => Dtype::F16,
        (TypeChar::Float, 4) => Dtype::F32,
        (TypeChar::Float, 8) => Dtype::F64,
        (TypeChar::Int, 4) => Dtype::I32,
        (TypeChar::Int, 8) => Dtype::I64,
        _ => return Err(unsupported()),
    };
    if stored.endianness() == Endianness::Big || header.order() == Order::Fortran {
        return Err(unsupported());
    }
    let shape: Vec<usize> = header.shape().iter().map(|&axis| axis as usize).collect();
    let data = element_count(&shape)
        .and_then(|count| file.slice(file.len() - rest.len(), count.checked_mul(dtype.size())?))
        .ok_or_else(|| Error::new(&origin, format!("is too short for the shape {shape:?} in its header")))?;
    Ok(Tensor { data, dtype, shape: Some(shape), origin })
}
