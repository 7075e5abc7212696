//! The gate's ruling and a suite for a terminal, and a suite as JSON.

use comfy_table::{CellAlignment, Table, presets};
use serde_json::{Value, json};

use super::table::{colour, paint};
use super::{gate, printable};
use crate::ci::{Case, Outcome, exit_code};
use crate::{Report, Status};

/// What follows one report's table: it comes last, since it sets the exit code.
pub(super) fn ruling(report: &Report) -> String {
    let Some(ruled) = &report.gate else { return String::new() };
    let (word, rest) = gate::ruling(report, ruled);
    let style = colour(if ruled.passed { Status::Match } else { Status::Diverged }).bold();
    format!("\n{}{rest}\n{}", paint(word, style), lost_rows(report))
}

pub(super) fn table(cases: &[Case]) -> String {
    let names: Vec<_> = cases.iter().map(|case| printable(&case.name)).collect();
    let name_width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let result_width = cases.iter().map(|case| gate::result(case).0.len()).max().unwrap_or(0);
    let mut out = String::new();
    for (case, name) in cases.iter().zip(&names) {
        let (word, status) = gate::result(case);
        let word = paint(&format!("{word:result_width$}"), colour(status));
        out += &format!("{word}  {name:name_width$}  {}\n", printable(&gate::reason(case)));
    }
    for (case, name) in cases.iter().zip(&names) {
        let lost = case.report().map(lost_rows).filter(|lost| !lost.is_empty());
        out.extend(lost.map(|lost| format!("\nLost in {name}:\n{lost}")));
    }
    format!("{out}\n{}\n", gate::tally(cases))
}

fn lost_rows(report: &Report) -> String {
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

pub(super) fn json(cases: &[Case]) -> Value {
    let one = |case: &Case| {
        let mut object = json!({"name": case.name, "result": gate::result(case).0, "reason": gate::reason(case)});
        if let (Outcome::Compared(report), Value::Object(object)) = (&case.outcome, &mut object) {
            object.extend(json!(report).as_object().cloned().unwrap_or_default());
        }
        object
    };
    json!({"passed": exit_code(cases) == 0, "cases": cases.iter().map(one).collect::<Vec<_>>()})
}
