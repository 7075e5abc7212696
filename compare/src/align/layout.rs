//! Finds the prompt's image rows.

use layerbisect_dump::Site;

use super::Aligned;
use crate::{RowKind, RowLayout};

pub(crate) fn row_layout(reference: &Aligned, ours: &Aligned) -> RowLayout {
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
        Some(pooled) => ids.iter().filter(|&&id| id == run[0]).count() == pooled.rows.len(),
        None => run.len() >= LONG_RUN,
    };
    is_placeholder.then(|| ids.iter().map(|&id| id == run[0]).collect())
}
