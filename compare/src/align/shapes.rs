//! Shapes for files that state none: from the other side, or from the number of ids.

use std::collections::BTreeMap;

use layerbisect_dump::{Dump, Part, Site, Tap, Tensor};

/// `pixels` have no natural rows, so their last axes are joined up to at least this width.
const PIXEL_ROW: usize = 256;

/// Taps of one family have one width.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Family {
    Integer,
    Pixels,
    Tower,
    Hidden,
    Router,
    Experts,
    Vocabulary,
}

impl Family {
    pub fn of(tap: Tap) -> Self {
        match tap.site {
            Site::Ids | Site::Positions | Site::Argmax => Self::Integer,
            Site::Pixels => Self::Pixels,
            Site::VisionEmbed | Site::VisionLayer(_) => Self::Tower,
            Site::Layer(_, Part::Router) => Self::Router,
            Site::Layer(_, Part::Experts) => Self::Experts,
            Site::Logits => Self::Vocabulary,
            _ => Self::Hidden,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Shapes {
    /// The reference's prompt rows.
    pub rows: usize,
    stated: BTreeMap<Tap, usize>,
    by_family: BTreeMap<Family, usize>,
    /// Whether only the port's file sizes give the hidden width. Its padding then passes for width.
    is_hidden_a_guess: bool,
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
        let is_hidden_a_guess =
            !by_family.contains_key(&Family::Hidden) && common_width(reference, Family::Hidden, rows).is_none();
        for family in [Family::Hidden, Family::Router, Family::Experts, Family::Vocabulary] {
            let width = common_width(reference, family, rows)
                .or_else(|| common_width(ours, family, counted(ours).unwrap_or(rows)));
            by_family.extend(width.filter(|_| !by_family.contains_key(&family)).map(|width| (family, width)));
        }
        // A tower may change its width from layer to layer, so there the port's own statement beats the family's.
        let tower = stated_widths(ours).filter(|(tap, _)| Family::of(*tap) == Family::Tower);
        let mut stated: BTreeMap<Tap, usize> = tower.chain(stated_widths(reference)).collect();
        // With several residual streams, `embed` and a layer's output are wider than the other hidden taps.
        let is_stream = |tap: Tap| matches!(tap.site, Site::Embed | Site::Layer(_, Part::Out));
        let hidden = |wanted: bool| {
            stated_widths(reference).find(|&(tap, _)| Family::of(tap) == Family::Hidden && is_stream(tap) == wanted)
        };
        if let (Some((_, streams)), Some((_, one))) = (hidden(true), hidden(false)) {
            for tap in ours.taps().filter(|&tap| Family::of(tap) == Family::Hidden) {
                stated.entry(tap).or_insert(if is_stream(tap) { streams } else { one });
            }
        }
        Self { rows, stated, by_family, is_hidden_a_guess }
    }

    /// None where nothing gives a width. The whole tensor is then one row.
    pub fn width(&self, tap: Tap, tensor: &Tensor) -> Option<usize> {
        let is_firm = !self.is_hidden_a_guess || Family::of(tap) != Family::Hidden || tap.site.is_per_token();
        let of_family = self.by_family.get(&Family::of(tap));
        self.stated.get(&tap).or(of_family.filter(|&&width| is_firm || tensor.len().is_multiple_of(width))).copied()
    }
}

fn tensors(dump: &Dump) -> impl Iterator<Item = (Tap, &Tensor)> {
    dump.taps().filter_map(|tap| Some((tap, dump.tensor(tap)?)))
}

fn stated_widths(dump: &Dump) -> impl Iterator<Item = (Tap, usize)> {
    tensors(dump).filter(|(tap, _)| Family::of(*tap) != Family::Integer).filter_map(|(tap, tensor)| {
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
    let mut counts = BTreeMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().rev().max_by_key(|&(_, count)| count).map(|(value, _)| value)
}
