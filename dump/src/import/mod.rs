//! Other people's file forms. Each is brought to little-endian, row-major tensors, in place where it already is one.

mod archive;
mod fp8;
pub(crate) mod log;
pub(crate) mod names;
mod npy;
mod pickle;
mod strided;
pub(crate) mod table;
mod torch;

use std::path::Path;

use safetensors::SafeTensors;

use crate::error::{Error, InFile, Result};
use crate::tensor::Bytes;
use crate::{Dtype, Tensor};
use archive::Archive;
use fp8::Element;
pub(crate) use torch::plain_values;

/// How a file is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Form {
    Bare(Dtype),
    Npy,
    Npz,
    Safetensors,
    Torch,
    /// A log, or under a tap's name a table of numbers.
    Text,
}

impl Form {
    pub fn from_suffix(suffix: &str) -> Option<Self> {
        match suffix.to_ascii_lowercase().as_str() {
            "npy" => Some(Self::Npy),
            "npz" => Some(Self::Npz),
            "safetensors" => Some(Self::Safetensors),
            "pt" | "pth" => Some(Self::Torch),
            "log" | "txt" | "csv" | "tsv" => Some(Self::Text),
            other => Dtype::from_suffix(other).map(Self::Bare),
        }
    }

    pub fn is_archive(self) -> bool {
        matches!(self, Self::Npz | Self::Safetensors | Self::Torch)
    }
}

/// An archive's entries by name. Those that were not wanted, or are not tensors, are left unread.
pub(crate) type Entries = Vec<(String, Option<Tensor>)>;

/// A file's tensors. A file that is one tensor has one entry, with an empty name.
pub(crate) fn read(path: &Path, form: Form, wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let (file, origin) = (Bytes::map(path)?, path.display().to_string());
    let alone = |tensor| vec![(String::new(), Some(tensor))];
    match form {
        Form::Bare(dtype) => Tensor::bare(file, dtype, origin).map(alone),
        Form::Npy => npy::read(&file, origin).map(alone),
        Form::Npz => read_npz(&file, &origin, wanted),
        Form::Safetensors => read_safetensors(&file, &origin, wanted),
        Form::Torch => torch::read(&file, &origin, wanted),
        Form::Text => Ok(Vec::new()),
    }
}

/// How an archive's entry is named in messages.
pub(crate) fn entry_origin(file: &str, name: &str) -> String {
    if name.is_empty() { file.to_owned() } else { format!("{file}[{name}]") }
}

fn read_npz(file: &Bytes, origin: &str, wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    let mut archive = Archive::open(file).in_file(origin)?;
    let entries = archive.names().into_iter().map(|stored| match stored.strip_suffix(".npy") {
        Some(name) if wanted(name) => {
            let origin = entry_origin(origin, name);
            Ok((name.to_owned(), Some(npy::read(&archive.read(&stored).in_file(&origin)?, origin)?)))
        }
        name => Ok((name.unwrap_or(&stored).to_owned(), None)),
    });
    entries.collect()
}

fn read_safetensors(file: &Bytes, origin: &str, wanted: &dyn Fn(&str) -> bool) -> Result<Entries> {
    const LENGTH_FIELD: usize = 8;
    let (header, metadata) = SafeTensors::read_metadata(file)
        .map_err(|error| format!("is not a valid safetensors file: {error}"))
        .in_file(origin)?;
    let entries = metadata.offset_keys().into_iter().map(|name| {
        let Some(info) = metadata.info(&name).filter(|_| wanted(&name)) else { return Ok((name, None)) };
        let origin = entry_origin(origin, &name);
        let stored = format!("{:?}", info.dtype).to_lowercase();
        let element =
            Element::named(&stored).ok_or_else(|| Error::new(&origin, format!("has type {stored}; save it as f32")))?;
        let data = file.slice(LENGTH_FIELD + header + info.data_offsets.0, info.data_offsets.1 - info.data_offsets.0);
        let data = data.ok_or("is cut short").in_file(&origin)?;
        let stored = strided::Stored::row_major(data, element.stored(), info.shape.clone());
        Ok((name, Some(element.read(stored.into_tensor(origin)?)?)))
    });
    entries.collect()
}
