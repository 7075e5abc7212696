//! The gate's ruling for a terminal.

use comfy_table::{CellAlignment, Table, presets};

use super::table::{colour, paint};
use super::{gate, printable};
use crate::{Report, Status};

/// What follows one report's table: it comes last, since it sets the exit code.
pub(super) fn ruling(report: &Report) -> String {
    let Some(ruled) = &report.gate else { return String::new() };
    let (word, rest) = gate::ruling(report, ruled);
    let style = colour(if ruled.passed { Status::Match } else { Status::Diverged }).bold();
    format!("\n{}{rest}\n{}", paint(word, style), lost_rows(report))
}

pub(super) fn lost_rows(report: &Report) -> String {
    let Some((rows, footnote)) = gate::lost_rows(report) else { return String::new() };
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(gate::FLIP_COLUMNS);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((2, 0));
        if !(1..=3).contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    format!("{table}\n  {footnote}\n")
}
