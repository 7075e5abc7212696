//! Two dumps, with every tap brought to the reference's rows and widths.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use layerbisect_dump::{Dump, Manifest, NameMap, Part, Site, Tap, Tensor, TopK};
use ndarray::Array2;

use crate::align::{Aligned, Shapes, batch, row_layout, vocabulary};
use crate::capture_mistakes::{self, Mistake, hidden_states};
use crate::report::{RoutedRow, Subject};
use crate::{ByExpert, Options, RowLayout, Rows};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Reference,
    Ours,
}

/// The reference's dump and the port's.
#[derive(Debug)]
pub struct Pair {
    pub(crate) reference: Aligned,
    pub(crate) ours: Aligned,
    /// The dump of `--floor-from`.
    pub(crate) healthy: Option<Aligned>,
    /// Those of the port's taps that are stored wrongly.
    pub(crate) storage_mistakes: Vec<Mistake>,
    layout: RowLayout,
}

impl Pair {
    /// Fails if a dump is unreadable, a tap has a size that nothing explains, or the models differ.
    pub fn open(reference: impl AsRef<Path>, ours: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let map = NameMap::from_arguments(&options.map)?;
        let mut reference = open(reference.as_ref(), &map.sparing_taps(), None)?;
        let ours = open(ours.as_ref(), &map, Some(&reference))?;
        reference.join_argmax_lines(None)?;
        hidden_states::rename_last_of_reference(&mut reference, &ours);
        let shapes = Shapes::infer(&reference, &ours);
        let reference = Aligned::reference(reference, &shapes)?;
        let (ours, storage_mistakes) = align_port(ours, &reference, &shapes)?;
        let healthy = match &options.floor_from {
            Some(path) => Some(align_port(open(path, &map, Some(&reference.dump))?, &reference, &shapes)?.0),
            None => None,
        };
        let layout = row_layout(&reference, &ours);
        Ok(Self { reference, ours, healthy, storage_mistakes, layout })
    }

    pub fn dump(&self, side: Side) -> &Dump {
        &self.side(side).dump
    }

    /// The taps that [`floats`](Self::floats), [`ids`](Self::ids) or [`positions`](Self::positions) can read.
    pub fn taps(&self, side: Side) -> Vec<Tap> {
        self.side(side).taps()
    }

    /// Which rows a side has of a tap, and how wide they are, without reading them.
    pub fn shape(&self, side: Side, tap: impl Into<Tap>) -> Option<(std::ops::Range<usize>, usize)> {
        self.side(side).views.get(&tap.into()).map(|view| (view.rows.clone(), view.width))
    }

    /// A float tap as rows x width. Flattened, `pixels` are in their stored order.
    pub fn floats(&self, side: Side, tap: impl Into<Tap>) -> Option<Rows<Array2<f32>>> {
        let view = self.side(side).views.get(&tap.into())?;
        let values = view.tensor.to_f32(0..view.rows.len() * view.width);
        let values = Array2::from_shape_vec((view.rows.len(), view.width), values).ok()?;
        Some(Rows { values, present: view.rows.clone() })
    }

    /// `ids`, `argmax`, `layer.N.experts` row after row, or their decode taps.
    pub fn ids(&self, side: Side, tap: impl Into<Tap>) -> Option<Rows<Vec<i64>>> {
        self.side(side).ids(tap.into())
    }

    /// Each row's best tokens. A port's values may be logits or log-probabilities, so only their differences count.
    pub fn top_k(&self, side: Side, decode: bool) -> Option<Rows<TopK>> {
        self.side(side).top_k(decode)
    }

    /// `positions` or `decode.positions` as 3 x rows.
    pub fn positions(&self, side: Side, decode: bool) -> Option<Rows<Array2<i64>>> {
        self.side(side).positions.get(&Site::Positions.tap(decode)).cloned()
    }

    /// Which of the reference's prompt rows are image rows.
    pub fn layout(&self) -> &RowLayout {
        &self.layout
    }

    /// Groups the `errors` of a tap's rows by the experts that they were sent to, by the port's routes if it has them.
    /// Rows whose error is NaN are left out. None unless the tap holds the output of a mixture of experts.
    pub fn by_expert(&self, tap: Tap, errors: &[f32], is_wrong: impl Fn(usize) -> bool) -> Option<ByExpert> {
        let Site::Layer(layer, Part::Mlp | Part::Out) = tap.site else { return None };
        let routed = |row: usize| {
            let experts =
                [&self.ours, &self.reference].into_iter().find_map(|side| side.experts(layer, tap.decode, row))?;
            let kind = self.layout.kinds.get(row).copied().filter(|_| !tap.decode);
            Some(RoutedRow { experts, kind, error: errors[row], is_wrong: is_wrong(row) })
        };
        let rows: Vec<RoutedRow> = (0..errors.len()).filter(|&row| !errors[row].is_nan()).filter_map(routed).collect();
        (!rows.is_empty()).then(|| ByExpert::new(tap, &rows))
    }

    /// The text of the token ids that either manifest knows.
    pub(crate) fn tokens(&self) -> BTreeMap<i64, String> {
        let manifests = [&self.ours, &self.reference].into_iter().filter_map(Aligned::manifest);
        manifests.flat_map(|manifest| manifest.tokens.clone()).collect()
    }

    pub(crate) fn subject(&self) -> Subject {
        let (sides, reference) = ([Side::Reference, Side::Ours], self.dump(Side::Reference));
        let manifest = reference.manifest();
        Subject {
            paths: sides.map(|side| self.dump(side).path().to_owned()),
            model: manifest.and_then(|manifest| manifest.model.clone()),
            prompt: manifest.and_then(|manifest| manifest.request.prompt.clone()),
            pictures: reference.pictures(),
            spans: manifest.map(|manifest| manifest.image_spans.clone()).unwrap_or_default(),
            decode_ids: self.ids(Side::Reference, Site::Ids.tap(true)).map(|ids| ids.values).unwrap_or_default(),
            positions: sides.map(|side| [false, true].map(|decode| self.positions(side, decode))),
            candidates: reference.top_k(false).map(|best| best.ids),
        }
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

fn open(path: &Path, map: &NameMap, reference: Option<&Dump>) -> Result<Dump> {
    let dump = Dump::open_beside(path, map, reference)?;
    if dump.is_empty() {
        let found = match &dump.ignored()[..] {
            [] => String::new(),
            names => format!(" (not understood: {})", crate::words::some_of(names)),
        };
        bail!("{}: holds no tap{found}; name files like ids.i32 and layer.0.out.f32, or use --map", path.display());
    }
    Ok(dump)
}

fn align_port(mut dump: Dump, reference: &Aligned, shapes: &Shapes) -> Result<(Aligned, Vec<Mistake>)> {
    check_same_architecture(&reference.dump, &dump)?;
    dump.split_deepstack(reference.dump.tensor(Site::Deepstack(0)).map(Tensor::len))?;
    dump.join_argmax_lines(Some(reference.rows))?;
    hidden_states::rename_last_of_port(&mut dump, reference);
    vocabulary::drop_padding(&mut dump, reference)?;
    batch::refuse(&dump, reference, shapes)?;
    let mut mistakes = capture_mistakes::in_storage(&dump, reference);
    let misstored: Vec<Tap> = mistakes.iter().flat_map(|mistake| mistake.taps.clone()).collect();
    mistakes.extend(capture_mistakes::in_extra_rows(&dump, &misstored, reference, shapes));
    let unread = mistakes.iter().flat_map(|mistake| mistake.taps.clone()).collect();
    Ok((Aligned::against(dump, unread, reference, shapes)?, mistakes))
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
