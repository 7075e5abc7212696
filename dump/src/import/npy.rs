//! NumPy's `.npy`, in any byte order, memory order and width.

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr};

use super::strided::Stored;
use crate::error::{InFile, Result};
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own reader refuses longer headers too.
const LONGEST_HEADER: usize = 10_000;

pub(super) fn read(file: &Bytes, origin: String) -> Result<Tensor> {
    stored(file).in_file(&origin)?.into_tensor(origin)
}

fn stored(file: &Bytes) -> std::result::Result<Stored, String> {
    check_header(file)?;
    let mut rest = &file[..];
    let header = NpyHeader::from_reader(&mut rest).map_err(|_| "has a damaged .npy header")?;
    let unsupported = || format!("has type {}; save it as an array of float32 or of integers", header.dtype().descr());
    let DType::Plain(element) = header.dtype() else { return Err(unsupported()) };
    let widen = |axes: &[u64]| axes.iter().map(|&axis| axis as usize).collect::<Vec<_>>();
    Ok(Stored {
        data: file.slice(file.len() - rest.len(), rest.len()).ok_or("is cut short")?,
        dtype: dtype(&element).ok_or_else(unsupported)?,
        shape: widen(header.shape()),
        strides: (header.order() == Order::Fortran).then(|| widen(header.strides())),
        big_endian: element.endianness() == Endianness::Big,
    })
}

/// npyz trusts the header: it allocates whatever length is claimed, multiplies the axes unchecked, and takes time
/// exponential in the nesting. So those three are checked first.
fn check_header(file: &[u8]) -> std::result::Result<(), &'static str> {
    let (length, text) =
        match file.strip_prefix(MAGIC).ok_or("is not a .npy file; a headerless one ends in its type, like .f32")? {
            [1, _, low, high, text @ ..] => (usize::from(u16::from_le_bytes([*low, *high])), text),
            [_, _, a, b, c, d, text @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, text),
            _ => return Err("has a damaged .npy header"),
        };
    let text = text.get(..length).filter(|_| length <= LONGEST_HEADER).ok_or("has a damaged .npy header")?;
    if text.iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err("is a structured array; save it as a plain array of numbers");
    }
    let shape = text.split(|&byte| byte == b'(').nth(1).and_then(|rest| rest.split(|&byte| byte == b')').next());
    let axes = String::from_utf8_lossy(shape.unwrap_or_default());
    let axes = axes.split(',').map(str::trim).filter(|axis| !axis.is_empty()).map(|axis| axis.parse().ok());
    let count = axes.collect::<Option<Vec<usize>>>().and_then(|shape| element_count(&shape));
    count.map(drop).ok_or("claims a shape that no file could hold")
}

fn dtype(element: &TypeStr) -> Option<Dtype> {
    let kind = match element.type_char() {
        TypeChar::Float => 'f',
        TypeChar::Int => 'i',
        TypeChar::Uint => 'u',
        // How NumPy saves the bfloat16 of ml_dtypes.
        TypeChar::RawData if element.size_field() == 2 => return Some(Dtype::Bf16),
        _ => return None,
    };
    Dtype::from_name(&format!("{kind}{}", element.size_field().checked_mul(8)?))
}
