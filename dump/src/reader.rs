//! Maps a dump and checks its structure. Values are not looked at: a NaN is for `compare` to report.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ndarray::Array2;

use crate::error::{Error, InFile, Result};
use crate::manifest::MANIFEST_FILE;
use crate::side::{self, TopK, UNFINISHED_FILE};
use crate::tensor::{Bytes, element_count};
use crate::{Dtype, Manifest, Site, Tap, Tensor, import, positions};

/// An open dump.
#[derive(Debug)]
pub struct Dump {
    path: PathBuf,
    manifest: Option<Manifest>,
    taps: BTreeMap<Tap, Tensor>,
    side: BTreeMap<String, Tensor>,
}

impl Dump {
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if path.join(UNFINISHED_FILE).exists() {
            return Err(Error::new(path, "is unfinished: its writer is still running or was interrupted; dump again"));
        }
        let manifest_path = path.join(MANIFEST_FILE);
        let manifest = match manifest_path.exists() {
            true => Some(Manifest::parse(&Bytes::map(&manifest_path)?).in_file(&manifest_path)?),
            false => None,
        };
        let mut dump = Self { path: path.to_owned(), manifest, taps: BTreeMap::new(), side: BTreeMap::new() };
        for entry in path.read_dir().in_file(path)? {
            dump.add_file(&entry.in_file(path)?.path())?;
        }
        Ok(dump)
    }

    fn add_file(&mut self, path: &Path) -> Result<()> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let Some((stem, suffix)) = name.rsplit_once('.') else { return Ok(()) };
        let tap = stem.parse::<Tap>().ok();
        let origin = path.display().to_string();
        let mut tensor = match Dtype::from_suffix(suffix) {
            _ if tap.is_none() && !side::is_top_k(stem) => return Ok(()),
            Some(dtype) => Tensor::bare(Bytes::map(path)?, dtype, origin)?,
            None if suffix == "npy" => import::npy::read(&Bytes::map(path)?, origin)?,
            None => return Ok(()),
        };
        if let Some(shape) = self.manifest.as_ref().and_then(|manifest| manifest.shapes.get(stem)) {
            if element_count(shape) != Some(tensor.len()) {
                return Err(Error::new(path, format!("does not hold the shape {shape:?} that the manifest gives")));
            }
            tensor.shape = Some(shape.clone());
        }
        let earlier = match tap {
            Some(tap) => self.taps.insert(tap, tensor),
            None => self.side.insert(stem.to_owned(), tensor),
        };
        earlier.map_or(Ok(()), |other| Err(Error::new(path, format!("{} holds the same tap", other.origin()))))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    /// The taps that are there, in the order that data flows.
    pub fn taps(&self) -> impl Iterator<Item = Tap> {
        self.taps.keys().copied()
    }

    /// A tap as it is stored.
    pub fn tensor(&self, tap: impl Into<Tap>) -> Option<&Tensor> {
        self.taps.get(&tap.into())
    }

    /// `ids`, `argmax` or their decode taps.
    pub fn ids(&self, tap: impl Into<Tap>) -> Option<Vec<i64>> {
        self.tensor(tap).map(Tensor::to_i64)
    }

    /// `positions` or `decode.positions` as 3 x rows, whatever their stored layout. The dump's ids give the rows.
    pub fn positions(&self, decode: bool) -> Result<Option<Array2<i64>>> {
        let Some(tensor) = self.tensor(Site::Positions.tap(decode)) else { return Ok(None) };
        let rows = self.tensor(Site::Ids.tap(decode)).map(Tensor::len);
        let planes = positions::three_planes(tensor, rows).ok_or_else(|| {
            let problem = format!("{} values are not 1, 3 or 4 planes of {} rows", tensor.len(), rows.unwrap_or(0));
            Error::new(tensor.origin(), problem)
        })?;
        Ok(Some(planes))
    }

    /// Every stored row of a float tap, padding included.
    pub fn rows(&self, tap: impl Into<Tap>, width: usize) -> Result<Option<Array2<f32>>> {
        let Some(tensor) = self.tensor(tap) else { return Ok(None) };
        let stated = tensor.shape().filter(|shape| shape.len() > 1 && !tensor.is_empty()).and_then(<[_]>::last);
        if width == 0 || !tensor.len().is_multiple_of(width) || stated.is_some_and(|&stated| stated != width) {
            let problem = format!("{} values are not rows of {width}; is it from another model?", tensor.len());
            return Err(Error::new(tensor.origin(), problem));
        }
        let rows = Array2::from_shape_vec((tensor.len() / width, width), tensor.to_f32(0..tensor.len()));
        rows.map(Some).in_file(tensor.origin())
    }

    /// Each row's best tokens, if the dump kept them.
    pub fn top_k(&self, decode: bool) -> Option<TopK> {
        let [ids, logits] = side::top_k_names(decode).map(|name| self.side.get(name));
        let (ids, logits) = (ids?, logits?);
        let shape = (ids.len() / side::TOP_K, side::TOP_K);
        Some(TopK {
            ids: Array2::from_shape_vec(shape, ids.to_i64()).ok()?,
            logits: Array2::from_shape_vec(shape, logits.to_f32(0..logits.len())).ok()?,
        })
    }

    /// The copies of the pictures, in prompt order.
    pub fn pictures(&self) -> Vec<PathBuf> {
        let names = self.manifest.iter().flat_map(|manifest| &manifest.request.pictures);
        names.map(|name| self.path.join(name)).collect()
    }
}
