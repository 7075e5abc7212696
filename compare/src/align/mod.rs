//! Decides which rows each stored tensor holds.

pub(crate) mod batch;
mod layout;
mod shapes;
pub(crate) mod vocabulary;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Result, anyhow, bail, ensure};
use layerbisect_dump::{Dump, Manifest, Part, Site, Tap, Tensor, TopK};
use ndarray::{Array2, s};

use crate::metrics::{Rows, View, is_unrelated};
use crate::words::{count, tap_list};
pub(crate) use layout::row_layout;
use shapes::Family;
pub(crate) use shapes::Shapes;

/// Each row's error is kept, so this bounds the memory that a tap takes.
const MOST_ROWS: usize = 1 << 23;

/// One dump's taps as rows.
#[derive(Debug)]
pub(crate) struct Aligned {
    pub dump: Dump,
    /// The prompt's rows, without padding.
    pub rows: usize,
    pub views: BTreeMap<Tap, View>,
    pub positions: BTreeMap<Tap, Rows<Array2<i64>>>,
    pub unread: Vec<Tap>,
    /// Says so if the dump is of another revision of the model than the reference.
    other_revision: Option<String>,
    padded: Vec<Tap>,
    last_row_only: Vec<Tap>,
    shapeless: Vec<Tap>,
    probabilities: Vec<Tap>,
}

impl Aligned {
    pub fn reference(dump: Dump, shapes: &Shapes) -> Result<Self> {
        let mut aligned = Self::empty(dump, shapes.rows);
        aligned.add_taps(shapes, None)?;
        Ok(aligned)
    }

    /// A port's dump. The `unread` taps are stored wrongly, and get no view.
    pub fn against(dump: Dump, unread: Vec<Tap>, reference: &Self, shapes: &Shapes) -> Result<Self> {
        let mut aligned = Self { unread, ..Self::empty(dump, reference.rows) };
        if let Some(ids) = aligned.usable(Site::Ids.into()).map(Tensor::to_i64) {
            aligned.rows = if reference.is_padded_to(&ids) { reference.rows } else { ids.len() };
        }
        aligned.add_taps(shapes, Some(reference))?;
        aligned.check_against(reference)?;
        aligned.other_revision = aligned.revision_notice(reference);
        Ok(aligned)
    }

    pub fn manifest(&self) -> Option<&Manifest> {
        self.dump.manifest()
    }

    pub fn taps(&self) -> Vec<Tap> {
        self.dump.taps().filter(|tap| self.views.contains_key(tap) || self.positions.contains_key(tap)).collect()
    }

    pub fn ids(&self, tap: Tap) -> Option<Rows<Vec<i64>>> {
        let view = self.views.get(&tap).filter(|_| tap.site.is_integer())?;
        let mut values = view.tensor.to_i64();
        values.truncate(view.rows.len() * view.width);
        Some(Rows { values, present: view.rows.clone() })
    }

    /// Each row's best tokens, without padding. One row alone is the last, as of any tap.
    pub fn top_k(&self, decode: bool) -> Option<Rows<TopK>> {
        let TopK { ids, logits } = self.dump.top_k(decode)?;
        let rows = self.own_rows(Site::Argmax.tap(decode)).unwrap_or(ids.nrows());
        let present = if ids.nrows() == 1 { rows.checked_sub(1)?..rows } else { 0..rows.min(ids.nrows()) };
        let kept = s![..present.len(), ..];
        Some(Rows { values: TopK { ids: ids.slice_move(kept), logits: logits.slice_move(kept) }, present })
    }

    /// The experts that a row was sent to in a layer, in rising order.
    pub fn experts(&self, layer: usize, decode: bool, row: usize) -> Option<Vec<usize>> {
        let view =
            self.views.get(&Site::Layer(layer, Part::Experts).tap(decode)).filter(|view| view.rows.contains(&row))?;
        let ids = view.piece(row, 0).into_iter();
        let mut experts: Vec<usize> = ids.filter(|&id| id >= 0.0).map(|id| id as usize).collect();
        experts.sort_unstable();
        Some(experts)
    }

    pub fn is_whitespace(&self, id: i64) -> bool {
        self.manifest().and_then(|manifest| manifest.tokens.get(&id)).is_some_and(|text| text.trim().is_empty())
    }

    /// What had to be assumed to read the dump.
    pub fn notices(&self) -> Vec<String> {
        let notes = [
            (&self.padded, "rows past the end were taken for padding and left out of"),
            (&self.last_row_only, "only the last row is there, and only it was compared, for"),
            (&self.shapeless, "neither dump gives a width, so the whole tensor counts as one row for"),
            (&self.probabilities, "the values are probabilities and not logits, so nothing was compared for"),
        ];
        let path = self.dump.path().display();
        let listed = notes.into_iter().filter(|(taps, _)| !taps.is_empty());
        let own = listed.map(|(taps, note)| format!("In {path}, {note} {}", tap_list(taps.iter().copied())));
        self.dump
            .notices()
            .iter()
            .cloned()
            .chain(self.other_revision.clone())
            .chain(own)
            .map(|note| note + ".")
            .collect()
    }

    fn empty(dump: Dump, rows: usize) -> Self {
        let (views, positions, unread, padded, last_row_only, shapeless, probabilities) = Default::default();
        Self {
            dump,
            rows,
            views,
            positions,
            unread,
            other_revision: None,
            padded,
            last_row_only,
            shapeless,
            probabilities,
        }
    }

    fn revision_notice(&self, reference: &Self) -> Option<String> {
        let (own, expected) = (self.manifest()?.revision()?, reference.manifest()?.revision()?);
        (own != expected).then(|| {
            format!(
                "{} is of revision {own} of its model, and the reference of {expected}; unless the two have the same \
                 weights and settings, dump both with one --revision",
                self.dump.path().display()
            )
        })
    }

    fn usable(&self, tap: Tap) -> Option<&Tensor> {
        self.dump.tensor(tap).filter(|_| !self.unread.contains(&tap))
    }

    /// Whether `ids` are this dump's own and then a filler. One more token, or more whitespace, is a template bug.
    fn is_padded_to(&self, ids: &[i64]) -> bool {
        let Some(own) = self.ids(Site::Ids.into()) else { return false };
        let Some(extra @ [filler, ..]) = ids.strip_prefix(&own.values[..]) else { return false };
        let is_filler = *filler <= 0 || extra.len() > 1 && !self.is_whitespace(*filler);
        is_filler && extra.iter().all(|id| id == filler)
    }

    fn add_taps(&mut self, shapes: &Shapes, reference: Option<&Self>) -> Result<()> {
        for tap in self.dump.taps().collect::<Vec<_>>() {
            let Some(tensor) = self.usable(tap).cloned() else { continue };
            let expected = reference.and_then(|reference| reference.views.get(&tap));
            if tap.site == Site::Positions {
                self.add_positions(tap, &tensor, shapes, reference)?;
            } else {
                let known = self.own_expert_count(tap, &tensor, expected).or(shapes.width(tap, &tensor));
                let width = self.width(tap, &tensor, known, expected)?;
                // Beside another prompt length, more picture rows are not padding.
                let same_length = reference.is_some_and(|reference| reference.rows == self.rows);
                let rows = self.held_rows(tap, &tensor, width, expected.filter(|_| same_length))?;
                let view = View { tensor, width, rows };
                let is_router = matches!(tap.site, Site::Layer(_, Part::Router));
                if is_router && view.is_in_unit_range() && expected.is_some_and(|expected| !expected.is_in_unit_range())
                {
                    self.probabilities.push(tap);
                } else {
                    self.views.insert(tap, view);
                }
            }
        }
        Ok(())
    }

    /// A port that chooses another number of experts has a bug, and is no other model.
    fn own_expert_count(&self, tap: Tap, tensor: &Tensor, expected: Option<&View>) -> Option<usize> {
        let expected = expected.filter(|_| Family::of(tap) == Family::Experts)?;
        let rows = self.own_rows(tap).filter(|&rows| tensor.len().is_multiple_of(rows) && !tensor.is_empty())?;
        let stated = tensor.shape().filter(|shape| shape.len() > 1).and_then(<[_]>::last).copied();
        stated.or(Some(tensor.len() / rows).filter(|&count| count < expected.width && tensor.len() != expected.width))
    }

    fn width(&mut self, tap: Tap, tensor: &Tensor, known: Option<usize>, expected: Option<&View>) -> Result<usize> {
        let whole = tensor.len().max(1);
        let Some(width) = known else {
            self.shapeless.extend(Some(tap).filter(|_| tap.site != Site::Pixels && !tensor.is_empty()));
            return Ok(whole);
        };
        if tap.site == Site::Pixels {
            // Another picture size is a finding, whatever its shape.
            let same_size = expected.is_none_or(|expected| expected.tensor.len() == tensor.len());
            return Ok(if same_size && tensor.len().is_multiple_of(width) { width } else { whole });
        }
        let origin = tensor.origin();
        if let Some(shape) = tensor.shape().filter(|shape| shape.len() > 1 && width > 1 && !tensor.is_empty()) {
            let has_width = (0..shape.len()).any(|axis| shape[axis..].iter().product::<usize>() == width);
            ensure!(has_width, "{origin}: has shape {shape:?}, but rows are {width} wide; are these different models?");
        }
        ensure!(
            tensor.len().is_multiple_of(width),
            "{origin}: {} {} values are not whole rows of {width}; check its type, and that both dumps are of one model",
            tensor.len(),
            tensor.dtype()
        );
        Ok(width)
    }

    /// How many rows the dump itself says that a per-token tap has.
    fn own_rows(&self, tap: Tap) -> Option<usize> {
        if tap.decode { self.usable(Site::Ids.tap(true)).map(Tensor::len) } else { Some(self.rows) }
    }

    fn held_rows(&mut self, tap: Tap, tensor: &Tensor, width: usize, expected: Option<&View>) -> Result<Range<usize>> {
        let stored = tensor.len() / width;
        ensure!(
            stored <= MOST_ROWS,
            "{}: has {stored} rows of {width}, past the limit of {MOST_ROWS}",
            tensor.origin()
        );
        let rows = match tap.site.is_per_token() {
            true => self.own_rows(tap),
            // Fewer rows mean another picture size, which is a finding.
            false => expected.map(|view| view.rows.len()).filter(|&rows| rows < stored),
        };
        match rows.unwrap_or(stored) {
            rows if stored >= rows => {
                self.padded.extend(Some(tap).filter(|_| stored > rows));
                Ok(0..rows)
            }
            rows if stored == 1 => {
                self.last_row_only.push(tap);
                Ok(rows - 1..rows)
            }
            rows => Err(self.too_few_rows(tensor, stored, width, rows)),
        }
    }

    fn too_few_rows(&self, tensor: &Tensor, stored: usize, width: usize, rows: usize) -> anyhow::Error {
        let source = if self.usable(Site::Ids.into()).is_some() { "its own ids call" } else { "the other dump calls" };
        anyhow!(
            "{}: holds {} of {width} {}, but {source} for {rows}; check its type, that every chunk was appended, and \
             that both dumps are of one model",
            tensor.origin(),
            count(stored, "row"),
            tensor.dtype()
        )
    }

    fn add_positions(&mut self, tap: Tap, tensor: &Tensor, shapes: &Shapes, reference: Option<&Self>) -> Result<()> {
        let expected = reference.and_then(|reference| reference.positions.get(&tap));
        let rows = self.own_rows(tap);
        let stored_ids = self.usable(Site::Ids.tap(tap.decode)).map(Tensor::len);
        let read = |stored: Option<usize>| {
            let planes = tensor.position_planes(stored)?;
            let rows = Some(rows.unwrap_or(planes.ncols())).filter(|&rows| rows <= planes.ncols())?;
            Some(planes.slice(s![.., ..rows]).to_owned())
        };
        // One plane that is padded like the layers can have the size of three or four whole ones.
        let as_the_layers = self.stored_layer_rows(tap.decode, shapes).and_then(|stored| read(Some(stored)));
        let planes = as_the_layers
            .filter(|planes| expected.is_some_and(|expected| expected.values == planes))
            .or_else(|| read(stored_ids.or(rows).or(expected.map(|expected| expected.present.end))))
            .or_else(|| read(rows));
        let positions = match (planes, rows) {
            (Some(values), _) => {
                let is_exact = [1, 3, 4].iter().any(|planes| planes * values.ncols() == tensor.len());
                self.padded.extend(Some(tap).filter(|_| !is_exact));
                Rows { present: 0..values.ncols(), values }
            }
            (None, Some(rows @ 1..)) if [1, 3, 4].contains(&tensor.len()) => {
                self.last_row_only.push(tap);
                Rows { values: tensor.position_planes(Some(1)).unwrap_or_default(), present: rows - 1..rows }
            }
            _ => bail!(
                "{}: {} values are not 1, 3 or 4 planes of {}",
                tensor.origin(),
                tensor.len(),
                count(rows.unwrap_or(0), "row")
            ),
        };
        self.positions.insert(tap, positions);
        Ok(())
    }

    /// The rows of the dump's first text layer, with any padding.
    fn stored_layer_rows(&self, decode: bool, shapes: &Shapes) -> Option<usize> {
        let tap = self.dump.taps().find(|tap| tap.decode == decode && tap.site.layer().is_some())?;
        let tensor = self.usable(tap)?;
        Some(tensor.len() / shapes.width(tap, tensor)?)
    }

    /// The sizes that only the two dumps together show to be impossible.
    fn check_against(&self, reference: &Self) -> Result<()> {
        let ids = |side: &Self| side.ids(Site::Ids.into()).map(|ids| ids.values);
        let same_ids = ids(self).is_some() && ids(self) == ids(reference);
        let shared = self.views.iter().filter_map(|(tap, view)| Some((*tap, reference.views.get(tap)?, view)));
        let hidden = shared.filter(|(tap, ..)| !tap.decode && Family::of(*tap) == Family::Hidden);
        let (per_token, image): (Vec<_>, Vec<_>) = hidden.partition(|(tap, ..)| tap.site.is_per_token());
        for (_, expected, view) in image.into_iter().filter(|_| same_ids) {
            if view.rows.len() < expected.rows.len() && view.width == expected.width {
                return Err(self.too_few_rows(&view.tensor, view.rows.len(), view.width, expected.rows.len()));
            }
        }
        // A wider model's bare files look like padded ones, until their values are read.
        let is_wider = |(tap, expected, view): &(Tap, &View, &View)| {
            self.padded.contains(tap) && view.tensor.len().is_multiple_of(self.rows) && is_unrelated(expected, view)
        };
        match per_token.first() {
            Some((_, _, view)) if per_token.iter().all(is_wider) => bail!(
                "{}: its rows look {} wide, and the reference's are {}; are these different models?",
                view.tensor.origin(),
                view.tensor.len() / self.rows,
                view.width
            ),
            _ => Ok(()),
        }
    }
}
