//! Reads what one process has written.

use std::path::{Path, PathBuf};

use crate::error::{Error, InFile, Result};
use crate::import::names::Slot;
use crate::manifest::{MANIFEST_FILE, Rank};
use crate::scan::{Contents, scan};
use crate::side::UNFINISHED_FILE;
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Manifest, NameMap, Site, Tap, Tensor};

pub(crate) struct Folder {
    pub manifest: Option<Manifest>,
    pub rank: Option<Rank>,
    pub contents: Contents,
}

impl Folder {
    /// `path` may also be one archive or log.
    pub fn open(path: &Path, map: &NameMap) -> Result<Self> {
        refuse_unfinished(path)?;
        let (mut manifest, mut rank) = (None, None);
        if let Some(file) = manifest_file(path) {
            let bytes = Bytes::map(&file)?;
            (manifest, rank) = (Some(Manifest::parse(&bytes).in_file(&file)?), Rank::parse(&bytes));
        }
        let mut contents = scan(path, map)?;
        // A writer may have started in the meantime.
        refuse_unfinished(path)?;
        for (slot, tensor) in &mut contents.tensors {
            let name = match slot {
                Slot::Tap(tap) | Slot::HiddenState(tap) => tap.to_string(),
                Slot::Side(file) => file.to_string(),
                Slot::Deepstack => continue,
            };
            if let Some(shape) = manifest.as_ref().and_then(|manifest| manifest.shapes.get(&name)) {
                apply_shape(tensor, shape, *slot)?;
            }
        }
        Ok(Self { manifest, rank, contents })
    }
}

/// In any letter case, like every other name.
fn manifest_file(dir: &Path) -> Option<PathBuf> {
    let entries = dir.read_dir().ok()?.flatten();
    entries.filter(|entry| entry.file_name().eq_ignore_ascii_case(MANIFEST_FILE)).map(|entry| entry.path()).max()
}

fn refuse_unfinished(path: &Path) -> Result<()> {
    match path.join(UNFINISHED_FILE).exists() {
        true => Err(Error::new(path, "is unfinished: its writer is still running or was interrupted; dump again")),
        false => Ok(()),
    }
}

/// Gives a headerless tensor the manifest's shape. Padding, the last row alone and a wrong type suffix pass, since
/// `compare` has more to say about those.
fn apply_shape(tensor: &mut Tensor, shape: &[usize], slot: Slot) -> Result<()> {
    let is_positions = matches!(slot, Slot::Tap(Tap { site: Site::Positions, .. }));
    if tensor.shape.is_some() || is_positions && element_count(shape) != Some(tensor.len()) {
        return Ok(());
    }
    let width = if let [_, .., width] = shape { *width } else { 1 };
    let is_whole_rows = width > 0 && tensor.len().is_multiple_of(width);
    let fits = |count: usize, dtype: Dtype| count.checked_mul(dtype.size()) == Some(tensor.data.len());
    tensor.shape = match element_count(shape) {
        Some(count) if count == tensor.len() => Some(shape.to_vec()),
        Some(count) if is_whole_rows && (tensor.len() > count || tensor.len() == width) => {
            Some(vec![tensor.len() / width, width])
        }
        Some(count) if Dtype::SUFFIXES.into_iter().any(|dtype| fits(count, dtype)) => None,
        _ => {
            let (len, shape) = (tensor.len(), &shape[..shape.len().min(8)]);
            let problem =
                format!("holds {len} values, not the shape {shape:?} that {MANIFEST_FILE} gives; is it cut short?");
            return Err(Error::new(tensor.origin(), problem));
        }
    };
    Ok(())
}
