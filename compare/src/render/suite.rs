//! A suite for a terminal, and as JSON.

use serde_json::{Value, json};

use super::gate_table::lost_rows;
use super::table::{colour, paint};
use super::{cases, printable};
use crate::ci::{Case, CaseResult, exit_code};

pub(super) fn table(cases: &[Case]) -> String {
    let names: Vec<_> = cases.iter().map(|case| printable(&case.name)).collect();
    let name_width = names.iter().map(|name| name.chars().count()).max().unwrap_or(0);
    let result_width = cases.iter().map(|case| cases::result(case).0.len()).max().unwrap_or(0);
    let mut out = String::new();
    for (case, name) in cases.iter().zip(&names) {
        let (word, status) = cases::result(case);
        let word = paint(&format!("{word:result_width$}"), colour(status));
        out += &format!("{word}  {name:name_width$}  {}\n", printable(&cases::reason(case)));
    }
    for (case, name) in cases.iter().zip(&names) {
        let lost = case.report().map(lost_rows).filter(|lost| !lost.is_empty());
        out.extend(lost.map(|lost| format!("\nLost in {name}:\n{lost}")));
    }
    format!("{out}\n{}\n", cases::tally(cases))
}

pub(super) fn json(cases: &[Case]) -> Value {
    let one = |case: &Case| {
        let mut object = json!({"name": case.name, "result": cases::result(case).0, "reason": cases::reason(case)});
        if let (CaseResult::Compared(report), Value::Object(object)) = (&case.result, &mut object) {
            object.extend(json!(report).as_object().cloned().unwrap_or_default());
        }
        object
    };
    json!({"passed": exit_code(cases) == 0, "cases": cases.iter().map(one).collect::<Vec<_>>()})
}
