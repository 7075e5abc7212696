//! The text that a port has added, lost, moved or changed.

use itertools::Itertools;
use similar::{Algorithm, DiffTag, capture_diff_slices};

use super::Description;

const TEMPLATE_FIX: &str = "Build the prompt as the checkpoint's chat template and processor do.";

/// How many places are quoted for one kind of change, and how many characters of each.
const QUOTED_PLACES: usize = 3;
const QUOTED_CHARACTERS: usize = 120;

/// Lists that differ in more places are other texts, and are told as one change.
const MOST_CHANGES: usize = 16;

/// A token that is repeated this often is quoted once, with its count.
const LONG_RUN: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Kind {
    Added,
    Lost,
    Moved,
    Replaced,
    /// The same text, in other tokens.
    Retokenised,
}

/// One place at which the two lists differ. `row` is the reference's.
struct Change<'a> {
    kind: Kind,
    row: usize,
    old: &'a [i64],
    new: &'a [i64],
    /// The port's row at which `new` starts, or for a move `old`.
    to: usize,
}

/// One description for each kind of change, in the order in which they first occur.
pub fn describe(expected: &[i64], found: &[i64], text: &dyn Fn(&[i64]) -> String) -> Vec<Description> {
    let changes = changes(expected, found, text);
    let kinds = changes.iter().map(|change| change.kind).unique();
    let described = |kind: Kind| {
        let places: Vec<String> =
            changes.iter().filter(|change| change.kind == kind).map(|change| change.words(text)).collect();
        let more = places
            .len()
            .checked_sub(QUOTED_PLACES)
            .filter(|&more| more > 0)
            .map(|more| format!("does the like in other places ({more} more)"));
        let (id, fix) = match kind {
            Kind::Added => ("text-added", TEMPLATE_FIX),
            Kind::Lost => ("text-lost", TEMPLATE_FIX),
            Kind::Moved => ("text-moved", TEMPLATE_FIX),
            Kind::Replaced => ("text-replaced", TEMPLATE_FIX),
            Kind::Retokenised => (
                "text-retokenised",
                "Use the checkpoint's own tokenizer, on the whole prompt at once, with its special tokens.",
            ),
        };
        Description { id, value: None, what: places.into_iter().take(QUOTED_PLACES).chain(more).join("; "), fix }
    };
    kinds.map(described).collect()
}

fn changes<'a>(expected: &'a [i64], found: &'a [i64], text: &dyn Fn(&[i64]) -> String) -> Vec<Change<'a>> {
    let mut changes = Vec::new();
    for (tag, old, new) in capture_diff_slices(Algorithm::Myers, expected, found).iter().map(|op| op.as_tag_tuple()) {
        let (row, to, old, new) = (old.start, new.start, &expected[old], &found[new]);
        let kind = match tag {
            DiffTag::Equal => continue,
            DiffTag::Insert => Kind::Added,
            DiffTag::Delete => Kind::Lost,
            DiffTag::Replace if text(old) == text(new) => Kind::Retokenised,
            DiffTag::Replace => Kind::Replaced,
        };
        changes.push(Change { kind, row, old, new, to });
    }
    if let [first, .., last] = &changes[..]
        && changes.len() > MOST_CHANGES
    {
        let (old, new) = (&expected[first.row..last.row + last.old.len()], &found[first.to..last.to + last.new.len()]);
        return vec![Change { kind: Kind::Replaced, old, new, ..*first }];
    }
    let is_move =
        |lost: &Change, added: &Change| (lost.kind, added.kind) == (Kind::Lost, Kind::Added) && lost.old == added.new;
    while let Some((lost, added)) = (0..changes.len())
        .cartesian_product(0..changes.len())
        .find(|&(lost, added)| is_move(&changes[lost], &changes[added]))
    {
        (changes[lost].kind, changes[lost].to) = (Kind::Moved, changes[added].to);
        changes.remove(added);
    }
    changes
}

impl Change<'_> {
    fn words(&self, text: &dyn Fn(&[i64]) -> String) -> String {
        let (row, [old, new]) = (self.row, [self.old, self.new].map(|ids| quoted(ids, text)));
        match self.kind {
            Kind::Added => format!("adds {new} at row {row}"),
            Kind::Lost => format!("lacks {old} at row {row}"),
            Kind::Moved => format!("has {old} at row {} and not at row {row}", self.to),
            Kind::Replaced => format!("has {new} for {old} at row {row}"),
            Kind::Retokenised => {
                format!("splits {old} at row {row} into {} tokens, not {}", self.new.len(), self.old.len())
            }
        }
    }
}

fn quoted(ids: &[i64], text: &dyn Fn(&[i64]) -> String) -> String {
    let quote = |ids: &[i64]| match text(ids) {
        words if words.is_empty() => format!("the ids {ids:?}"),
        words if words.chars().count() > QUOTED_CHARACTERS => {
            format!("{:?}...", String::from_iter(words.chars().take(QUOTED_CHARACTERS)))
        }
        words => format!("{words:?}"),
    };
    let runs = ids.chunk_by(i64::eq).chunk_by(|run| (run.len() >= LONG_RUN).then_some((run[0], run.len())));
    let parts = runs.into_iter().map(|(long, runs)| match long {
        Some((id, times)) => format!("{} x{times}", quote(&[id])),
        None => quote(&runs.collect::<Vec<_>>().concat()),
    });
    parts.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    /// Each character is a token, and `&` is the one token for `ab`.
    fn described(expected: &str, found: &str) -> Vec<String> {
        let [expected, found] = [expected, found].map(|text| Vec::from_iter(text.bytes().map(i64::from)));
        let text = |ids: &[i64]| String::from_iter(ids.iter().map(|&id| char::from(id as u8))).replace('&', "ab");
        super::describe(&expected, &found, &text).into_iter().map(|one| format!("{}: {}", one.id, one.what)).collect()
    }

    #[test]
    fn another_text_is_one_change() {
        assert_eq!(described(&"a.b.".repeat(20), &"c.d.".repeat(20)).len(), 1);
    }

    #[test]
    fn each_kind_of_change_is_told_apart() {
        assert_eq!(described("user hi", "SYS:user hi"), [r#"text-added: adds "SYS:" at row 0"#]);
        assert_eq!(described("a[####]b", "ab"), [r##"text-lost: lacks "[" "#" x4 "]" at row 1"##]);
        assert_eq!(described("XYprompt.", "promptXY."), [r#"text-moved: has "XY" at row 6 and not at row 0"#]);
        assert_eq!(described("x&y", "xaby"), [r#"text-retokenised: splits "ab" at row 1 into 2 tokens, not 1"#]);
        assert_eq!(
            described("x1y.", "x2y"),
            [r#"text-replaced: has "2" for "1" at row 1"#, r#"text-lost: lacks "." at row 3"#]
        );
    }
}
