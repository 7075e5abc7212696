//! NumPy's `.npy`, in any byte order, memory order and width.

use npyz::{DType, Endianness, NpyHeader, Order, TypeChar, TypeStr};

use super::fp8::{Element, Fp8};
use super::strided::Stored;
use crate::error::{InFile, Result};
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own reader refuses longer headers too.
const LONGEST_HEADER: usize = 10_000;

pub(super) fn read(file: &Bytes, origin: String) -> Result<Tensor> {
    let (stored, element) = stored(file).in_file(&origin)?;
    element.read(stored.into_tensor(origin)?)
}

fn stored(file: &Bytes) -> std::result::Result<(Stored, Element), String> {
    let end = check_header(file)?;
    // ml_dtypes describes its float8_e5m2 as a float of one byte, which npyz refuses.
    let mut head = file[..end].to_vec();
    let e5m2 = head.windows(4).position(|word| word == b"<f1'" || word == b"|f1'");
    e5m2.into_iter().for_each(|at| head[at..at + 2].copy_from_slice(b"|V"));
    let header = NpyHeader::from_reader(&head[..]).map_err(|_| "has a damaged .npy header")?;
    let unsupported = || format!("has type {}; save it as an array of float32 or of integers", header.dtype().descr());
    let DType::Plain(described) = header.dtype() else { return Err(unsupported()) };
    let widen = |axes: &[u64]| axes.iter().map(|&axis| axis as usize).collect::<Vec<_>>();
    let element = e5m2.map(|_| Element::Fp8(Fp8::E5M2)).or_else(|| element(&described)).ok_or_else(unsupported)?;
    let stored = Stored {
        data: file.slice(end, file.len() - end).ok_or("is cut short")?,
        dtype: element.stored(),
        shape: widen(header.shape()),
        strides: (header.order() == Order::Fortran).then(|| widen(header.strides())),
        big_endian: described.endianness() == Endianness::Big,
    };
    Ok((stored, element))
}

/// npyz trusts the header: it allocates whatever length is claimed, multiplies the axes unchecked, and takes time
/// exponential in the nesting. So those three are checked first. Gives where the header ends.
fn check_header(file: &[u8]) -> std::result::Result<usize, &'static str> {
    let (length, text) =
        match file.strip_prefix(MAGIC).ok_or("is not a .npy file; a headerless one ends in its type, like .f32")? {
            [1, _, low, high, text @ ..] => (usize::from(u16::from_le_bytes([*low, *high])), text),
            [_, _, a, b, c, d, text @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, text),
            _ => return Err("has a damaged .npy header"),
        };
    let start = file.len() - text.len();
    let text = text.get(..length).filter(|_| length <= LONGEST_HEADER).ok_or("has a damaged .npy header")?;
    if text.iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err("is a structured array; save it as a plain array of numbers");
    }
    let shape = text.split(|&byte| byte == b'(').nth(1).and_then(|rest| rest.split(|&byte| byte == b')').next());
    let axes = String::from_utf8_lossy(shape.unwrap_or_default());
    let axes = axes.split(',').map(str::trim).filter(|axis| !axis.is_empty()).map(|axis| axis.parse().ok());
    let count = axes.collect::<Option<Vec<usize>>>().and_then(|shape| element_count(&shape));
    count.map(|_| start + length).ok_or("claims a shape that no file could hold")
}

fn element(described: &TypeStr) -> Option<Element> {
    let kind = match (described.type_char(), described.size_field()) {
        (TypeChar::Float, _) => 'f',
        (TypeChar::Int, _) => 'i',
        (TypeChar::Uint, _) => 'u',
        // How NumPy saves the bfloat16 and float8_e4m3fn of ml_dtypes.
        (TypeChar::RawData, 2) => return Some(Element::Plain(Dtype::Bf16)),
        (TypeChar::RawData, 1) => return Some(Element::Fp8(Fp8::E4M3)),
        _ => return None,
    };
    Dtype::from_name(&format!("{kind}{}", described.size_field().checked_mul(8)?)).map(Element::Plain)
}
