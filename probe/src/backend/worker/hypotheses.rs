//! The worker's edits as hypotheses.

use layerbisect_compare::SourceLine;
use layerbisect_explain::{Hypothesis, Offset, Parameter, RowCount, Scale, Traits, Wording};

use super::protocol::{self, Edit, Source};

/// `rows` is the length of the prompt.
pub fn hypothesis(key: &str, edit: Edit, rows: usize) -> Hypothesis {
    let Edit { kind, parameter, what, fix, site, source, plainness, is_rare } = edit;
    let parameter = match parameter {
        protocol::Parameter::None => Parameter::None,
        protocol::Parameter::Choice(names) => Parameter::Choice(names),
        protocol::Parameter::Scale { healthy, usual, range } => Parameter::Scale(Scale { healthy, usual, range }),
        // Nothing says whether the number is a period, so the search must allow for one.
        protocol::Parameter::Rows { spares_earlier_rows } => {
            Parameter::Rows(RowCount { is_period: true, spares_earlier_rows })
        }
        protocol::Parameter::Offset => Parameter::Offset(Offset { from_row: 0, largest: rows as i64, likely: None }),
        protocol::Parameter::Fitted => Parameter::Fitted,
    };
    let source = source.map(|Source { file, line, text, around: (first, lines) }| SourceLine {
        file,
        line,
        text,
        around: (first..).zip(lines).collect(),
    });
    let is_users = kind == "user";
    Hypothesis {
        key: key.into(),
        parameter,
        forms: Vec::new(),
        unrestricted: key.strip_prefix("decode:").map(str::to_owned),
        // None is marked as sparing the prompt: hundreds can't be told apart under the noise of a few decode rows.
        traits: Traits { plainness, is_users, is_rare, ..Traits::default() },
        wording: Wording {
            id: kind,
            what,
            fix,
            program: (!is_users).then(|| "reference".into()),
            site,
            source,
            ..Wording::default()
        },
    }
}

/// `None` for the user's own, which no `--fault` names.
pub fn in_prompt_only(everywhere: &Hypothesis) -> Option<Hypothesis> {
    let mut restricted = everywhere.clone();
    restricted.key.insert_str(0, "prompt:");
    restricted.wording.what += ", in the prompt only";
    restricted.wording.fix += " The code for decode steps has it right.";
    (!everywhere.traits.is_users).then_some(restricted)
}
