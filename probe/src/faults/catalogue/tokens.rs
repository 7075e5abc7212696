use crate::faults::{Edit, Fault, Setting, Values, needs};
use crate::geometry::Size;
use crate::inputs::{Layout, Processor};
use crate::models::Model;

pub const FAULTS: &[Fault] = &[
    Fault {
        id: "bos-doubled",
        wrong: "adds a start token that the template already has",
        fix: "Tokenise the rendered template without adding special tokens.",
        needs: needs::ANY,
        values: Values::None,
        forms: &[],
        edit: Edit::Ids(|ids, model, _| {
            ids.insert(0, start_token(ids, model).or(model.tokenizer.bos())?);
            Some(())
        }),
    },
    Fault {
        id: "bos-missing",
        wrong: "leaves out the start token",
        fix: "Keep the template's first token; don't strip it expecting the tokenizer to add it back.",
        needs: needs::ANY,
        values: Values::None,
        forms: &[],
        edit: Edit::Ids(|ids, model, _| start_token(ids, model).map(|_| _ = ids.remove(0))),
    },
    Fault {
        id: "template-whitespace",
        wrong: "gains or loses a newline or space around a turn or a picture",
        fix: "Render the checkpoint's own chat template with `trim_blocks` and `lstrip_blocks`, and don't trim the result.",
        needs: needs::ANY,
        values: Values::None,
        forms: &["gained", "lost"],
        edit: Edit::Ids(edit_whitespace),
    },
    Fault {
        id: "slice-markers-missing",
        wrong: "leaves out the tokens between slices or tiles",
        fix: "Write each crop between its markers, with the newline between rows of the grid.",
        needs: needs::SLICES,
        values: Values::None,
        forms: &[],
        edit: Edit::Ids(drop_markers),
    },
    Fault {
        id: "slice-grid-swapped",
        wrong: "swaps the rows and columns of the slice grid",
        fix: "Check which of the grid's two numbers counts rows: processors return it in either order.",
        needs: needs::SLICES,
        values: Values::None,
        forms: &["after-sizing", "before-sizing"],
        edit: Edit::Layout(swap_grid),
    },
    Fault {
        id: "image-row-count",
        wrong: "gives a picture another number of rows",
        fix: "Follow the processor's size rules: its slice limit, its area bounds, and rounding half to even.",
        needs: needs::TOWER,
        values: Values::None,
        forms: &[],
        edit: Edit::Layout(change_row_count),
    },
];

fn start_token(ids: &[i64], model: &Model) -> Option<i64> {
    ids.first().copied().filter(|&id| model.tokenizer.is_marker(id) && model.image_rows(&[id]).is_empty())
}

fn edit_whitespace(ids: &mut Vec<i64>, model: &Model, setting: Setting) -> Option<()> {
    let tokenizer = &model.tokenizer;
    let mut after_markers = (1..=ids.len()).rev().filter(|&row| tokenizer.is_marker(ids[row - 1]));
    if setting.form == "gained" {
        let row = after_markers.next()?;
        ids.insert(row, *tokenizer.encode("\n", false).ok()?.last()?);
    } else {
        let row = after_markers.find(|&row| row < ids.len() && tokenizer.decode(&ids[row..=row]).trim().is_empty())?;
        ids.remove(row);
    }
    Some(())
}

/// Joins every two crops that only markers and line breaks part.
fn drop_markers(ids: &mut Vec<i64>, model: &Model, _: Setting) -> Option<()> {
    let is_filler = |&id: &i64| model.tokenizer.is_marker(id) || model.tokenizer.decode(&[id]).trim().is_empty();
    let before = ids.len();
    for pair in model.image_rows(ids).windows(2).rev() {
        let gap = pair[0] as usize + 1..pair[1] as usize;
        if ids[gap.clone()].iter().all(is_filler) {
            ids.drain(gap);
        }
    }
    (ids.len() < before).then_some(())
}

/// A port that swaps the grid before it sizes the slices gives them another shape too.
fn swap_grid(layout: &mut Layout, picture: Size, processor: &dyn Processor, setting: Setting) {
    let Some(slicing) = &mut layout.slicing else { return };
    slicing.grid = slicing.grid.transposed();
    if setting.form == "before-sizing" {
        slicing.cell = processor.cell(picture, slicing.grid).unwrap_or(slicing.cell);
    }
}

/// A slice limit of one, or where there are no slices, a width that was rounded the other way.
fn change_row_count(layout: &mut Layout, _: Size, processor: &dyn Processor, _: Setting) {
    if layout.slicing.take().is_none() {
        let unit = processor.unit();
        layout.overview.width += if layout.overview.width > unit { -unit } else { unit };
    }
}
