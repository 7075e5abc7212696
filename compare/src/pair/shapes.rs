//! Shapes for files that state none: from the other side, or from the number of ids.

use std::collections::BTreeMap;

use layerbisect_dump::{Dump, Site, Tap, Tensor};

use super::Aligned;
use crate::{RowKind, RowLayout};

/// `pixels` have no natural rows, so their last axes are joined up to at least this width.
const PIXEL_ROW: usize = 256;

/// Taps of one family have one width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    Integer,
    Pixels,
    Tower,
    Hidden,
    Vocabulary,
}

impl Family {
    pub fn of(tap: Tap) -> Self {
        match tap.site {
            Site::Ids | Site::Positions | Site::Argmax => Self::Integer,
            Site::Pixels => Self::Pixels,
            Site::VisionEmbed | Site::VisionLayer(_) => Self::Tower,
            Site::Logits => Self::Vocabulary,
            _ => Self::Hidden,
        }
    }
}

#[derive(Debug)]
pub(super) struct Shapes {
    /// The reference's prompt rows.
    pub rows: usize,
    stated: BTreeMap<Tap, usize>,
    by_family: BTreeMap<Family, usize>,
}

impl Shapes {
    pub fn infer(reference: &Dump, ours: &Dump) -> Self {
        let mut by_family = BTreeMap::from([(Family::Integer, 1)]);
        for (tap, width) in stated_widths(reference).chain(stated_widths(ours)) {
            by_family.entry(Family::of(tap)).or_insert(width);
        }
        let counted = |dump: &Dump| dump.tensor(Site::Ids).map(Tensor::len);
        let rows = counted(reference)
            .or_else(|| implied_rows(reference, &by_family))
            .or_else(|| counted(ours))
            .or_else(|| implied_rows(ours, &by_family))
            .unwrap_or(1);
        for family in [Family::Hidden, Family::Vocabulary] {
            let width = common_width(reference, family, rows)
                .or_else(|| common_width(ours, family, counted(ours).unwrap_or(rows)));
            by_family.extend(width.filter(|_| !by_family.contains_key(&family)).map(|width| (family, width)));
        }
        // A tower may change its width from layer to layer, so there the port's own statement beats the family's.
        let tower = stated_widths(ours).filter(|(tap, _)| Family::of(*tap) == Family::Tower);
        Self { rows, stated: tower.chain(stated_widths(reference)).collect(), by_family }
    }

    /// None where nothing gives a width. The whole tensor is then one row.
    pub fn width(&self, tap: Tap) -> Option<usize> {
        self.stated.get(&tap).or_else(|| self.by_family.get(&Family::of(tap))).copied()
    }
}

fn tensors(dump: &Dump) -> impl Iterator<Item = (Tap, &Tensor)> {
    dump.taps().filter_map(|tap| Some((tap, dump.tensor(tap)?)))
}

fn stated_widths(dump: &Dump) -> impl Iterator<Item = (Tap, usize)> {
    tensors(dump).filter(|(tap, _)| !tap.site.is_integer()).filter_map(|(tap, tensor)| {
        let axes = tensor.shape().filter(|shape| shape.len() > 1)?.iter().rev();
        let least = if tap.site == Site::Pixels { PIXEL_ROW } else { 1 };
        let width = axes.copied().reduce(|width, axis| if width < least { width * axis } else { width })?;
        (width > 0).then_some((tap, width))
    })
}

/// The prompt rows of a dump without ids.
fn implied_rows(dump: &Dump, widths: &BTreeMap<Family, usize>) -> Option<usize> {
    let per_token = tensors(dump).filter(|(tap, _)| !tap.decode && tap.site.is_per_token());
    let rows = per_token.filter_map(|(tap, tensor)| match tap.site {
        Site::Positions => Some(tensor.position_planes(None)?.ncols()),
        _ => Some(tensor.len() / widths.get(&Family::of(tap))?),
    });
    most_common(rows.filter(|&rows| rows > 1))
}

fn common_width(dump: &Dump, family: Family, rows: usize) -> Option<usize> {
    let members = tensors(dump).filter(|(tap, _)| !tap.decode && tap.site.is_per_token() && Family::of(*tap) == family);
    let lengths = members.map(|(_, tensor)| tensor.len()).filter(|&len| len > 0);
    most_common(lengths.map(|len| if len.is_multiple_of(rows) { len / rows } else { len }))
}

fn most_common(values: impl Iterator<Item = usize>) -> Option<usize> {
    counts(values).into_iter().rev().max_by_key(|&(_, count)| count).map(|(value, _)| value)
}

fn counts<T: Ord>(values: impl Iterator<Item = T>) -> BTreeMap<T, usize> {
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts
}

pub(super) fn row_layout(reference: &Aligned, ours: &Aligned) -> RowLayout {
    let mut is_image = vec![false; reference.rows];
    let spans = reference.manifest().map(|manifest| &manifest.image_spans[..]).unwrap_or_default();
    for rows in spans.iter().map(|span| span.prompt_rows()) {
        is_image.get_mut(rows).unwrap_or_default().fill(true);
    }
    if spans.is_empty() {
        is_image = placeholder_rows(reference, ours).unwrap_or(is_image);
    }
    let first_image = is_image.iter().position(|&is_image| is_image).unwrap_or(usize::MAX);
    let kinds = is_image.iter().enumerate().map(|(row, &is_image)| match is_image {
        true => RowKind::Image,
        false if row > first_image => RowKind::AfterImage,
        false => RowKind::Text,
    });
    RowLayout { kinds: kinds.collect(), chunk: ours.manifest().and_then(|manifest| manifest.chunk) }
}

/// The placeholder is the id that occurs once for each row of `pooled`, or without that tap the one in a long run.
fn placeholder_rows(reference: &Aligned, ours: &Aligned) -> Option<Vec<bool>> {
    const LONG_RUN: usize = 16;
    let ids = reference.ids(Site::Ids.into())?.values;
    let pooled = [reference, ours].into_iter().find_map(|side| side.views.get(&Site::Pooled.into()));
    let run = ids.chunk_by(|a, b| a == b).max_by_key(|run| run.len())?;
    let is_placeholder = match pooled {
        Some(pooled) => counts(ids.iter())[&run[0]] == pooled.rows.len(),
        None => run.len() >= LONG_RUN,
    };
    is_placeholder.then(|| ids.iter().map(|&id| id == run[0]).collect())
}
