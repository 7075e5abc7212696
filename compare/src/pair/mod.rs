//! Two dumps, with every tap brought to the reference's rows and widths.

mod align;
mod shapes;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use layerbisect_dump::{Dump, Manifest, NameMap, Site, Tap, Tensor};
use ndarray::Array2;

use crate::capture::hidden_states;
use crate::{Options, RowLayout};
pub(crate) use align::Aligned;
use shapes::Shapes;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Reference,
    Ours,
}

/// A tap's values, without padding.
#[derive(Debug, Clone)]
pub struct Rows<V> {
    pub values: V,
    /// Which rows `values` holds: all of them, or only the last.
    pub present: Range<usize>,
}

/// A stored tensor as rows. Its first stored row is `rows.start`.
#[derive(Debug, Clone)]
pub(crate) struct View {
    pub tensor: Tensor,
    pub width: usize,
    pub rows: Range<usize>,
}

impl View {
    /// A tensor of unknown width is one row, of any length, so rows are copied in pieces of this many values.
    pub const PIECE: usize = 1 << 18;

    fn elements(&self, row: usize) -> Range<usize> {
        let start = (row - self.rows.start) * self.width;
        start..start + self.width
    }

    pub fn bytes(&self, row: usize) -> &[u8] {
        self.tensor.bytes(self.elements(row))
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        self.tensor.to_f32(self.elements(row))
    }

    pub fn piece(&self, row: usize, first_column: usize) -> Vec<f32> {
        let Range { start, end } = self.elements(row);
        self.tensor.to_f32(start + first_column..end.min(start + first_column + Self::PIECE))
    }
}

/// The reference's dump and the port's.
#[derive(Debug)]
pub struct Pair {
    pub(crate) reference: Aligned,
    pub(crate) ours: Aligned,
    /// The dump of `--floor-from`.
    pub(crate) healthy: Option<Aligned>,
    layout: RowLayout,
}

impl Pair {
    /// Fails if a dump is unreadable, a tap has a size that nothing explains, or the models differ.
    pub fn open(reference: impl AsRef<Path>, ours: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let map = NameMap::from_arguments(&options.map)?;
        let (mut reference, ours) = (open(reference.as_ref(), &map.sparing_taps())?, open(ours.as_ref(), &map)?);
        reference.join_argmax_lines(None)?;
        hidden_states::rename_last_of_reference(&mut reference, &ours);
        let shapes = Shapes::infer(&reference, &ours);
        let reference = Aligned::reference(reference, &shapes)?;
        let against_reference = |dump: Dump| {
            check_same_architecture(&reference.dump, &dump)?;
            Aligned::against(dump, &reference, &shapes)
        };
        let ours = against_reference(ours)?;
        let healthy = options.floor_from.as_deref().map(|path| against_reference(open(path, &map)?)).transpose()?;
        let layout = RowLayout::of(&reference, &ours);
        Ok(Self { reference, ours, healthy, layout })
    }

    pub fn dump(&self, side: Side) -> &Dump {
        &self.side(side).dump
    }

    /// The taps that [`floats`](Self::floats), [`ids`](Self::ids) or [`positions`](Self::positions) can read.
    pub fn taps(&self, side: Side) -> Vec<Tap> {
        self.side(side).taps()
    }

    /// A float tap as rows x width. Flattened, `pixels` are in their stored order.
    pub fn floats(&self, side: Side, tap: impl Into<Tap>) -> Option<Rows<Array2<f32>>> {
        let view = self.side(side).views.get(&tap.into())?;
        let values = view.tensor.to_f32(0..view.rows.len() * view.width);
        let values = Array2::from_shape_vec((view.rows.len(), view.width), values).ok()?;
        Some(Rows { values, present: view.rows.clone() })
    }

    /// `ids`, `argmax` or their decode taps.
    pub fn ids(&self, side: Side, tap: impl Into<Tap>) -> Option<Rows<Vec<i64>>> {
        self.side(side).ids(tap.into())
    }

    /// `positions` or `decode.positions` as 3 x rows.
    pub fn positions(&self, side: Side, decode: bool) -> Option<Rows<Array2<i64>>> {
        self.side(side).positions.get(&Site::Positions.tap(decode)).cloned()
    }

    /// Which of the reference's prompt rows are image rows.
    pub fn layout(&self) -> &RowLayout {
        &self.layout
    }

    /// The text of the token ids that either manifest knows.
    pub(crate) fn tokens(&self) -> BTreeMap<i64, String> {
        let manifests = [&self.ours, &self.reference].into_iter().filter_map(Aligned::manifest);
        manifests.flat_map(|manifest| manifest.tokens.clone()).collect()
    }

    /// Every dump that was opened.
    pub(crate) fn sides(&self) -> impl Iterator<Item = &Aligned> {
        [&self.reference, &self.ours].into_iter().chain(&self.healthy)
    }

    fn side(&self, side: Side) -> &Aligned {
        match side {
            Side::Reference => &self.reference,
            Side::Ours => &self.ours,
        }
    }
}

fn open(path: &Path, map: &NameMap) -> Result<Dump> {
    let dump = Dump::open_with(path, map)?;
    if dump.is_empty() {
        let found = match &dump.ignored()[..] {
            [] => String::new(),
            names => format!(" (not understood: {})", crate::words::some_of(names)),
        };
        bail!("{}: holds no tap{found}; name files like ids.i32 and layer.0.out.f32, or use --map", path.display());
    }
    Ok(dump)
}

fn check_same_architecture(reference: &Dump, ours: &Dump) -> Result<()> {
    fn architecture(manifest: Option<&Manifest>) -> Option<&str> {
        manifest?.architecture.as_deref()
    }
    if let (Some(expected), Some(found)) = (architecture(reference.manifest()), architecture(ours.manifest())) {
        let (reference, ours) = (reference.path().display(), ours.path().display());
        ensure!(expected == found, "{reference} and {ours} are dumps of different models: {expected} and {found}");
    }
    Ok(())
}
