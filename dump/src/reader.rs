//! Maps a dump and checks its structure. Values are not looked at: a NaN is for `compare` to report.

use std::path::{Path, PathBuf};

use ndarray::Array2;

use crate::error::{Error, InFile, Result};
use crate::folder::Folder;
use crate::import::names::Slot;
use crate::ranks::{self, Shares, folders};
use crate::scan::Contents;
use crate::side::{self, SideKind, TopK};
use crate::{Copies, Excerpt, Manifest, NameMap, Site, Tap, Tensor, dumpers};

/// No model adds picture rows after more layers than this.
const MOST_DEEPSTACK_SETS: usize = 256;
/// A row of the top-k files is no wider than this.
const MOST_BEST_TOKENS: usize = 128;

/// An open dump.
#[derive(Debug)]
pub struct Dump {
    path: PathBuf,
    manifest: Option<Manifest>,
    contents: Contents,
}

impl Dump {
    /// Opens a folder, or one archive or log.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &NameMap::default())
    }

    /// As [`open`](Self::open), with the user's own names.
    pub fn open_with(path: impl AsRef<Path>, map: &NameMap) -> Result<Self> {
        Self::open_beside(path, map, None)
    }

    /// As [`open_with`](Self::open_with). The `reference` shows how the parts of several ranks fit together.
    pub fn open_beside(path: impl AsRef<Path>, map: &NameMap, reference: Option<&Self>) -> Result<Self> {
        let (path, reference) = (path.as_ref(), reference.map(|reference| &reference.contents));
        let (mut manifest, mut shares, mut contents) = (None, Shares::new(), Contents::default());
        if let Some(saved) = dumpers::read(path, map, reference)? {
            (shares, contents) = saved;
        } else {
            let mut own = Folder::open(path, map)?;
            let others = folders::find(path, own.rank.as_ref(), &mut own.contents);
            manifest = own.manifest;
            if others.is_empty() {
                contents = own.contents;
            } else {
                folders::add(0, own.rank.as_ref(), own.contents, &mut shares, &mut contents);
            }
            for (index, folder) in others {
                let other = Folder::open(&folder, map)?;
                folders::add(index, other.rank.as_ref(), other.contents, &mut shares, &mut contents);
                manifest = manifest.or(other.manifest);
            }
        }
        ranks::join(&shares, reference, &mut contents)?;
        let mut dump = Self { path: path.to_owned(), manifest, contents };
        dump.split_deepstack(None)?;
        Ok(dump)
    }

    /// What the ranks have of a tap, where they should be equal and are not.
    pub fn copies(&self, tap: Tap) -> Option<&Copies> {
        self.contents.copies.get(&tap)
    }

    /// Splits one `deepstack` tensor that holds every set. A set has the size of `pooled`, or else `set_len` values.
    pub fn split_deepstack(&mut self, set_len: Option<usize>) -> Result<()> {
        let Some(set_len) = self.tensor(Site::Pooled).map(Tensor::len).or(set_len) else { return Ok(()) };
        let Some(all) = self.contents.tensors.remove(&Slot::Deepstack).filter(|all| !all.is_empty()) else {
            return Ok(());
        };
        if !all.len().is_multiple_of(set_len) || all.len() / set_len > MOST_DEEPSTACK_SETS {
            let problem = format!("{} values are not whole deepstack sets of {set_len}, the size of pooled", all.len());
            return Err(Error::new(all.origin(), problem));
        }
        let bytes = set_len * all.dtype.size();
        for (set, data) in (0..).map_while(|set| Some((set, all.data.slice(set * bytes, bytes)?))) {
            let tensor = Tensor { data, shape: None, ..all.clone() };
            self.contents.insert(Slot::Tap(Site::Deepstack(set).into()), tensor)?;
        }
        Ok(())
    }

    /// Makes `argmax` of a log's several `rows-argmax:` lines, where the dump has no ids to count the prompt's `rows`.
    pub fn join_argmax_lines(&mut self, rows: Option<usize>) -> Result<()> {
        self.contents
            .argmax_lines
            .take()
            .map_or(Ok(()), |(origin, lines)| self.contents.add_argmax(origin, lines, rows))
    }

    /// Whether the tap was saved as one of transformers' `hidden_states`.
    pub fn is_hidden_state(&self, tap: Tap) -> bool {
        self.contents.hidden_states.contains(&tap)
    }

    /// Gives a tap another name. A tap that already has that name stays, and this one is dropped.
    pub fn rename(&mut self, from: Tap, to: Tap) {
        if let Some(tensor) = self.contents.tensors.remove(&Slot::Tap(from)) {
            self.contents.notices.push(format!("{} was read as {to}", tensor.origin()));
            if self.contents.hidden_states.remove(&from) && self.tensor(to).is_none() {
                self.contents.hidden_states.insert(to);
            }
            self.contents.tensors.entry(Slot::Tap(to)).or_insert(tensor);
        }
    }

    /// Keeps the first `kept` values of each of a tap's rows, which are stored `width` wide.
    pub fn crop_columns(&mut self, tap: Tap, width: usize, kept: usize) -> Result<()> {
        let tensor = self.contents.tensors.get_mut(&Slot::Tap(tap));
        let Some(tensor) = tensor.filter(|_| kept < width) else { return Ok(()) };
        let (size, rows) = (tensor.dtype.size(), tensor.len() / width);
        let mut data = Vec::new();
        data.try_reserve_exact(rows * kept * size)
            .map_err(|_| Error::new(&tensor.origin, "is too large to copy in memory; save it without its padding"))?;
        tensor.data.chunks_exact(width * size).for_each(|row| data.extend_from_slice(&row[..kept * size]));
        let leading = tensor.shape().and_then(|shape| shape.strip_suffix(&[width])).map_or(vec![rows], <[_]>::to_vec);
        (tensor.data, tensor.shape) = (data.into(), Some([leading, vec![kept]].concat()));
        let notice =
            format!("{} has rows of {width}, and the values past {kept} were taken for padding", tensor.origin);
        self.contents.notices.push(notice);
        Ok(())
    }

    /// Whether nothing in it was understood.
    pub fn is_empty(&self) -> bool {
        self.contents.tensors.is_empty() && self.contents.excerpts.is_empty() && self.contents.argmax_lines.is_none()
    }

    /// The files and archive entries that were not understood.
    pub fn ignored(&self) -> Vec<String> {
        let unsplit = self.contents.tensors.get(&Slot::Deepstack);
        let unsplit = unsplit.map(|all| format!("{} (no pooled tap gives the size of a set)", all.origin()));
        let unpaired = [false, true].into_iter().filter(|&decode| self.top_k(decode).is_none()).flat_map(|decode| {
            let files = [SideKind::TopIds, SideKind::TopLogits].map(|kind| self.side_file(kind, decode));
            let problem = format!("topk.ids and topk.logits must both hold rows of 2 to {MOST_BEST_TOKENS}");
            files.into_iter().flatten().map(move |file| format!("{} ({problem})", file.origin()))
        });
        self.contents.ignored.iter().cloned().chain(unsplit).chain(unpaired).collect()
    }

    /// What had to be assumed to read it.
    pub fn notices(&self) -> &[String] {
        &self.contents.notices
    }

    /// The taps that are known only from a print-out.
    pub fn excerpts(&self) -> impl Iterator<Item = (Tap, &Excerpt)> {
        self.contents.excerpts.iter().map(|(tap, excerpt)| (*tap, excerpt))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_ref()
    }

    /// The taps that are there, in the order that data flows.
    pub fn taps(&self) -> impl Iterator<Item = Tap> {
        self.contents.tensors.keys().filter_map(|slot| if let Slot::Tap(tap) = slot { Some(*tap) } else { None })
    }

    /// A tap as it is stored.
    pub fn tensor(&self, tap: impl Into<Tap>) -> Option<&Tensor> {
        self.contents.tensor(tap.into())
    }

    /// `ids`, `argmax`, `layer.N.experts` row after row, or their decode taps.
    pub fn ids(&self, tap: impl Into<Tap>) -> Option<Vec<i64>> {
        self.tensor(tap).map(Tensor::to_i64)
    }

    /// `positions` or `decode.positions` as 3 x rows, whatever their stored layout. The dump's ids give the rows.
    pub fn positions(&self, decode: bool) -> Result<Option<Array2<i64>>> {
        let Some(tensor) = self.tensor(Site::Positions.tap(decode)) else { return Ok(None) };
        let rows = self.tensor(Site::Ids.tap(decode)).map(Tensor::len);
        let planes = tensor.position_planes(rows).ok_or_else(|| {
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

    /// Each row's best tokens, if the dump kept at least two. Bare files have as many rows as its `argmax` or its ids.
    pub fn top_k(&self, decode: bool) -> Option<TopK> {
        let (ids, logits) = (self.side_file(SideKind::TopIds, decode)?, self.side_file(SideKind::TopLogits, decode)?);
        let stated = ids.shape().filter(|shape| shape.len() > 1).and_then(<[_]>::last).copied();
        let rows = [Site::Argmax, Site::Ids].into_iter().filter_map(|site| self.tensor(site.tap(decode)));
        let counted = rows.filter_map(|rows| ids.len().checked_div(rows.len()).filter(|_| ids.len() % rows.len() == 0));
        let mut widths = stated.into_iter().chain(counted).chain([side::TOP_K, ids.len()]);
        let width = widths.find(|&width| (2..=MOST_BEST_TOKENS).contains(&width) && ids.len().is_multiple_of(width))?;
        let shape = (ids.len() / width, width);
        Some(TopK {
            ids: Array2::from_shape_vec(shape, ids.to_i64()).ok()?,
            logits: Array2::from_shape_vec(shape, logits.to_f32(0..logits.len())).ok()?,
        })
    }

    /// `layer.N.margin`: for each row, the smallest change of its router logits, as an L2 norm, that changes its experts.
    pub fn route_margins(&self, layer: usize, decode: bool) -> Option<Vec<f32>> {
        self.side_file(SideKind::Margin(layer), decode).map(|margins| margins.to_f32(0..margins.len()))
    }

    fn side_file(&self, kind: SideKind, decode: bool) -> Option<&Tensor> {
        self.contents.tensors.get(&Slot::Side(kind.file(decode)))
    }

    /// The copies of the pictures, in prompt order.
    pub fn pictures(&self) -> Vec<PathBuf> {
        let names = self.manifest.iter().flat_map(|manifest| &manifest.request.pictures);
        names.map(|name| self.path.join(name)).collect()
    }
}
