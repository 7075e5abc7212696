//! Explains other ids by taking both prompts apart: the start token, the pictures, and the text around them.

use super::{Recognised, injection};
use crate::backend::native::inputs::Inputs;
use crate::faults::{Faults, Injection, Setting};
use crate::models::Model;

/// The faults that turn the reference's ids into the port's. There are several readings if the ids can't tell them
/// apart, and none if some difference is not in the catalogue.
pub fn readings(inputs: &Inputs) -> Vec<Vec<Recognised>> {
    let model = inputs.model;
    let (start, reference, ours) = start_token(model, &inputs.port.reference_ids, &inputs.port.ids);
    let (reference, ours) = (Parts::of(model, reference), Parts::of(model, ours));
    let Some(text) = whitespace(model, &reference.text(), &ours.text()) else { return Vec::new() };
    let reading = |pictures: Option<Recognised>| {
        let mut reading: Vec<Recognised> = start.iter().chain(&text).cloned().chain(pictures).collect();
        reading.dedup_by_key(|found| found.injection.fault.id);
        reading
    };
    if reference.pictures == ours.pictures {
        return vec![reading(None)];
    }
    let other_cuts = other_cuts(inputs, reference.pictures, ours.pictures);
    let is_exact = |found: &Recognised| inputs.prompt_with(&Faults(vec![found.injection.clone()])).is_some();
    let edited = edited_pictures(model, reference.pictures, ours.pictures).filter(|found| {
        other_cuts.is_empty() || found.injection.fault.id != "image-row-count" && !other_cuts.iter().any(is_exact)
    });
    other_cuts.into_iter().chain(edited).map(|found| reading(Some(found))).collect()
}

fn recognised(id: &str, model: &Model, evidence: String) -> Recognised {
    Recognised { injection: injection(id, model), evidence }
}

/// A fault in the start token, and both sides' ids with it undone.
fn start_token<'a>(model: &Model, reference: &'a [i64], ours: &'a [i64]) -> (Option<Recognised>, &'a [i64], &'a [i64]) {
    let tokenizer = &model.tokenizer;
    let is_start = |id: i64| Some(id) == tokenizer.bos() || id == reference[0] && tokenizer.is_marker(id);
    let found = |id, token: i64, verb: &str| {
        let evidence = format!("The port's ids {verb} {:?} at the start.", tokenizer.decode(&[token]));
        Some(recognised(id, model, evidence))
    };
    match (reference, ours) {
        (&[a, b, ..], &[first, c, d, ..]) if is_start(first) && [a, b] == [c, d] && [a, b] != [first, c] => {
            (found("bos-doubled", first, "have one more"), reference, &ours[1..])
        }
        (&[first, a, b, ..], &[c, d, ..]) if is_start(first) && [a, b] == [c, d] && [first, a] != [c, d] => {
            (found("bos-missing", first, "lack"), &reference[1..], ours)
        }
        _ => (None, reference, ours),
    }
}

/// A prompt cut around its image rows. The markers and line breaks next to them count as the pictures'.
struct Parts<'a> {
    before: &'a [i64],
    pictures: &'a [i64],
    after: &'a [i64],
}

impl<'a> Parts<'a> {
    fn of(model: &Model, ids: &'a [i64]) -> Self {
        let pads = model.image_rows(ids);
        let Some((&first, &last)) = pads.first().zip(pads.last()) else {
            return Self { before: ids, pictures: &[], after: &[] };
        };
        let is_text = |&id: &i64| !model.tokenizer.is_marker(id) && !is_blank(model, id);
        let start = ids[..first as usize].iter().rposition(is_text).map_or(0, |row| row + 1);
        let end = ids[last as usize..].iter().position(is_text).map_or(ids.len(), |row| last as usize + row);
        Self { before: &ids[..start], pictures: &ids[start..end], after: &ids[end..] }
    }

    fn text(&self) -> Vec<i64> {
        [self.before, self.after].concat()
    }
}

fn is_blank(model: &Model, id: i64) -> bool {
    let text = model.tokenizer.decode(&[id]);
    !text.is_empty() && text.trim().is_empty()
}

/// `Some(None)` for equal ids, the fault for texts that differ only in whitespace, and `None` for anything else.
fn whitespace(model: &Model, reference: &[i64], ours: &[i64]) -> Option<Option<Recognised>> {
    if reference == ours {
        return Some(None);
    }
    let [reference, ours] = [reference, ours].map(|ids| model.tokenizer.decode(ids));
    let visible = |text: &str| text.split_whitespace().collect::<String>();
    (reference != ours && visible(&reference) == visible(&ours)).then(|| {
        let shared = reference.char_indices().zip(ours.chars()).take_while(|((_, a), b)| a == b).last();
        let at = shared.map_or(0, |((at, c), _)| at + c.len_utf8());
        let blank = |text: &str| text[at..].chars().take_while(|c| c.is_whitespace()).collect::<String>();
        let before = &reference[reference.floor_char_boundary(at.saturating_sub(24))..at];
        let place = if before.is_empty() { "where they first differ".into() } else { format!("after {before:?}") };
        let evidence = format!(
            "Both prompts read the same apart from whitespace: {place} the reference has {:?} and the port {:?}.",
            blank(&reference),
            blank(&ours)
        );
        Some(recognised("template-whitespace", model, evidence))
    })
}

/// The faults that cut the pictures in another way and thereby give the port's markers.
fn other_cuts(inputs: &Inputs, reference: &[i64], ours: &[i64]) -> Vec<Recognised> {
    let model = inputs.model;
    let markers = |ids: &[i64]| {
        let mut ids = ids.to_vec();
        ids.dedup_by(|a, b| a == b && !model.image_rows(&[*a]).is_empty());
        ids
    };
    let reproduces = |cut: &Injection| {
        let Some(ids) = inputs.ids_with(&Faults(vec![cut.clone()])) else { return false };
        let replayed = Parts::of(model, &ids).pictures;
        replayed == ours
            || cut.fault.id != "exif-ignored"
                && markers(replayed) == markers(ours)
                && markers(ours) != markers(reference)
    };
    let evidence = "Cutting the picture that way gives the port's markers, in the port's order.";
    ["exif-ignored", "slice-grid-swapped"]
        .into_iter()
        .flat_map(|id| in_each_form(injection(id, model)))
        .filter(reproduces)
        .map(|injection| Recognised { injection, evidence: evidence.into() })
        .collect()
}

fn in_each_form(default: Injection) -> Vec<Injection> {
    let in_form = |&form| Injection { setting: Setting { form, ..default.setting }, ..default.clone() };
    let others: Vec<_> = default.fault.forms.iter().skip(1).map(in_form).collect();
    [vec![default], others].concat()
}

fn edited_pictures(model: &Model, reference: &[i64], ours: &[i64]) -> Option<Recognised> {
    let [reference_pads, our_pads] = [reference, ours].map(|ids| model.image_rows(ids));
    if reference_pads.len() != our_pads.len() {
        let evidence =
            format!("The port has {} image rows where the reference has {}.", our_pads.len(), reference_pads.len());
        return (!our_pads.is_empty()).then(|| recognised("image-row-count", model, evidence));
    }
    if let Some(found) = whitespace(model, reference, ours) {
        return found;
    }
    let span = |pads: &[i64]| pads.last().zip(pads.first()).map(|(last, first)| last - first);
    let mut remaining = reference.iter();
    let only_lacks = ours.iter().all(|id| remaining.any(|other| other == id));
    let is_sliced = injection("slice-markers-missing", model).fault.applies_to(model);
    (only_lacks && is_sliced && span(&our_pads) < span(&reference_pads)).then(|| {
        let evidence = format!(
            "The port has every image row, and lacks {} of the tokens between them.",
            reference.len() - ours.len()
        );
        recognised("slice-markers-missing", model, evidence)
    })
}
