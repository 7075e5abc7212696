//! The catalogue for people: `--list-faults`, and the page in the docs.

use super::catalogue::GROUPS;
use super::{Fault, Values};
use crate::models::Model;

const INTRODUCTION: &str = "\
# Faults

<!-- Generated from probe/src/faults/catalogue by `./dev docs`. -->

Each fault is a mistake that a port can make in one of [`probe`'s own families](models.md). [Bugs](bugs.md) has others, each
with a link to its report. `probe --explain` tries the faults on a port's dump, and
`probe --fault ID[:FORM][=VALUE][@LAYERS]` injects one, as in `--fault rope-theta=10000@3,7-9`. The flag can be repeated.
`probe MODEL --list-faults` lists those that a model can have.

- Without `@LAYERS` a fault is in every layer that can have it. For a fault in the tower's blocks, they are the tower's.
  For a fault in the norms, the final norm is the layer after the last, and `@all` leaves it out.
- A position fault changes the `positions` tap. With `@LAYERS` or `@all` it acts inside the layers, and the tap looks right.
- A chunk fault takes its chunk size from `--chunk`, or else uses 64.
- `prefix-cache-state-missing` acts as if that many rows, 64 by default, came from a cache; with `--prefix-cache`, on real hits.
- `prefix-cache-ignores-image` first sends the prompt with each picture's negative. `--explain` can't replay it.
- Forms are different ways to make the same mistake. The first value and the first form are the defaults.
";

/// One line for each fault, or for each that `model` can have.
pub fn as_text(model: Option<&Model>) -> String {
    let mut text = String::new();
    for (title, faults) in GROUPS {
        let possible = faults.iter().filter(|fault| model.is_none_or(|model| fault.applies_to(model)));
        let lines: String = possible.map(line).collect();
        if !lines.is_empty() {
            text += &format!("{title}\n{lines}");
        }
    }
    text
}

fn line(fault: &Fault) -> String {
    let options = options(fault).replace('`', "");
    let options = if options.is_empty() { options } else { format!(" ({options})") };
    format!("  {:<31}{}{options}\n", fault.id, fault.wrong.replace('`', ""))
}

pub fn as_markdown() -> String {
    let mut page = INTRODUCTION.to_owned();
    for (title, faults) in GROUPS {
        page += &format!(
            "\n## {title}\n\n| id | the port ... | what to change | models with | options |\n|---|---|---|---|---|\n"
        );
        for fault @ Fault { id, wrong, fix, needs, .. } in faults {
            page += &format!("| `{id}` | {wrong} | {fix} | {} | {} |\n", needs.what, options(fault));
        }
    }
    page
}

fn options(fault: &Fault) -> String {
    let list = |names: &[&str]| names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    let value = match fault.values {
        Values::None => None,
        Values::Names(names) => Some(list(names)),
        Values::Scale(scale) => Some(scale.meaning.into()),
        Values::Rows(_) => Some("a row count".into()),
        Values::Chunk => Some("the chunk size".into()),
        Values::Offset(_) => Some("the offset".into()),
    };
    let forms = (!fault.forms.is_empty()).then(|| format!("forms: {}", list(fault.forms)));
    value.map(|value| format!("value: {value}")).into_iter().chain(forms).collect::<Vec<_>>().join("; ")
}
