//! The rule that each wrong stretch of positions follows.

use std::ops::Range;

use itertools::Itertools;
use layerbisect_compare::RowLayout;
use layerbisect_dump::words::ranges;

use super::{Description, Position};

const PLANES: [&str; 3] = ["t", "h", "w"];
const FIX: &str =
    "Work the positions out once for the whole prompt, give each chunk its own slice, and decode on from the largest.";

/// How many stretches are put into words. With more, no rule is worth telling.
const TOLD_STRETCHES: usize = 3;

/// Stretches that start this near each other are no chunks.
const SMALLEST_CHUNK: usize = 4;

/// What the port has in a row, given the reference's positions. The plainer rules come first.
#[derive(Clone, Copy, PartialEq)]
enum Rule {
    /// The reference's, plus this on each plane.
    Shifted(Position),
    /// The row's own number plus this, on all planes.
    Counting(i64),
    Constant(Position),
    /// What the reference has this many rows earlier.
    Earlier(usize),
    /// For each plane, that of the reference which it holds.
    Planes([usize; 3]),
}

impl Rule {
    /// Those that hold in this row.
    fn at(row: usize, expected: &[Position], found: Position) -> impl Iterator<Item = Self> {
        let shift = [0, 1, 2].map(|plane| found[plane].wrapping_sub(expected[row][plane]));
        let rules = [
            Self::Counting(0),
            Self::Shifted(shift),
            Self::Counting(found[0].wrapping_sub(row as i64)),
            Self::Constant(found),
            Self::Earlier(row),
        ];
        let planes = (0..27).map(|code| Self::Planes([code / 9, code / 3 % 3, code % 3]));
        rules.into_iter().chain(planes).filter(move |rule| rule.gives(row, expected) == found)
    }

    fn gives(self, row: usize, expected: &[Position]) -> Position {
        match self {
            Self::Shifted(shift) => [0, 1, 2].map(|plane| expected[row][plane].wrapping_add(shift[plane])),
            Self::Counting(offset) => [offset.wrapping_add(row as i64); 3],
            Self::Constant(position) => position,
            Self::Earlier(rows) => expected[row - rows],
            Self::Planes(planes) => planes.map(|plane| expected[row][plane]),
        }
    }

    fn words(self, first: usize, expected: &[Position]) -> String {
        let last = expected.len() - 1;
        match self {
            Self::Shifted(_) | Self::Earlier(_) | Self::Counting(_)
                if first > 0 && self.gives(first, expected) == [0; 3] =>
            {
                "starts again at 0".into()
            }
            Self::Shifted([t, h, w]) if t == h && h == w => format!("is off by {t:+}"),
            Self::Shifted(shift) => format!("is off by {shift:?} on (t, h, w)"),
            Self::Counting(0) => "uses the row's number on all planes".into(),
            Self::Counting(offset) if self.gives(last, expected) == expected[last] => {
                format!("uses the formula of a decode step, the row's number {offset:+}, on all planes")
            }
            Self::Counting(offset) => format!("uses the row's number {offset:+} on all planes"),
            Self::Constant(position) => format!("stays at {position:?}"),
            Self::Earlier(rows) => format!("uses the positions of {rows} rows earlier"),
            Self::Planes(planes) => {
                format!("has the planes ({}) for (t, h, w)", planes.map(|plane| PLANES[plane]).join(", "))
            }
        }
    }
}

/// None if the positions are right, or follow no few rules. The rows from `prompt` on are decode steps.
pub fn describe(expected: &[Position], found: &[Position], prompt: usize, layout: &RowLayout) -> Option<Description> {
    let stretches = stretches(expected, found);
    let starts: Vec<usize> = stretches.iter().map(|(rows, _)| rows.start).filter(|&start| start < prompt).collect();
    // A stretch that starts with a picture, or a few rows into it, says nothing about chunks.
    let is_by_picture =
        |&row: &usize| !layout.kinds.get(row.saturating_sub(2)..=row).unwrap_or_default().iter().all_equal();
    let chunk = starts.first().copied().filter(|&first| {
        first >= SMALLEST_CHUNK
            && starts.iter().all(|start| start.is_multiple_of(first))
            && !starts.iter().all(is_by_picture)
    });
    let told = stretches.iter().map(|(rows, rule)| {
        let place = match (rows.start.checked_sub(prompt), rows.end == found.len()) {
            (Some(0), true) => "in the decode steps".into(),
            (Some(step), true) => format!("from decode step {step} on"),
            (Some(step), false) => format!("in decode step {}", ranges(&Vec::from_iter(step..rows.end - prompt))),
            (None, true) => format!("from row {} on", rows.start),
            (None, false) => format!("in rows {}-{}", rows.start, rows.end - 1),
        };
        (rule.words(rows.start, expected), place)
    });
    let told: Vec<(String, Vec<String>)> = told
        .chunk_by(|(rule, _)| rule.clone())
        .into_iter()
        .map(|(rule, places)| (rule, places.map(|(_, place)| place).collect()))
        .collect();
    if told.is_empty() || told.len() > TOLD_STRETCHES && 4 * stretches.len() > found.len() - stretches[0].0.start {
        return None;
    }
    let sentence = |(rule, places): &(String, Vec<String>)| match places.len() {
        ..=TOLD_STRETCHES => format!("{rule} {}", places.join(", and ")),
        count => format!("{rule} {}, and in {} more stretches", places[0], count - 1),
    };
    let more = (told.len() > TOLD_STRETCHES)
        .then(|| format!("follows other such rules ({} more)", told.len() - TOLD_STRETCHES));
    let mut what = told.iter().take(TOLD_STRETCHES).map(sentence).chain(more).join("; then it ");
    what.extend(chunk.map(|chunk| match starts.len() {
        1 => format!(". If it feeds the prompt in chunks, the second may start at row {chunk}"),
        _ => format!(". That fits chunks of {chunk} rows"),
    }));
    Some(Description { id: "positions-rule", value: chunk, what, fix: FIX })
}

/// From each wrong row on, the rule that holds longest. Rows that it happens to get right belong to its stretch.
fn stretches(expected: &[Position], found: &[Position]) -> Vec<(Range<usize>, Rule)> {
    let (mut stretches, mut next) = (Vec::new(), 0);
    while let Some(start) = (next..found.len()).find(|&row| expected[row] != found[row]) {
        let end = |rule: &Rule| {
            (start..found.len()).find(|&row| rule.gives(row, expected) != found[row]).unwrap_or(found.len())
        };
        let rule = Rule::at(start, expected, found[start])
            .min_by_key(|rule| std::cmp::Reverse(end(rule)))
            .expect("a shift always holds");
        next = end(&rule);
        stretches.push((start..next, rule));
    }
    stretches
}

#[cfg(test)]
mod tests {
    use layerbisect_compare::RowKind;

    use super::*;

    /// 5 rows of text, a picture of 4 x 6, 11 more rows, and 3 decode steps.
    fn described(port: impl Fn(usize, &[Position]) -> Position) -> Option<(Option<usize>, String)> {
        let picture = (0..24).map(|patch| [5, 5 + patch / 6, 5 + patch % 6]);
        let expected: Vec<Position> =
            (0..5).map(|row| [row; 3]).chain(picture).chain((11..25).map(|row| [row; 3])).collect();
        let kinds = [vec![RowKind::Text; 5], vec![RowKind::Image; 24], vec![RowKind::AfterImage; 11]].concat();
        let found: Vec<Position> = (0..expected.len()).map(|row| port(row, &expected)).collect();
        describe(&expected, &found, 40, &RowLayout { kinds, chunk: None }).map(|one| (one.value, one.what))
    }

    #[test]
    fn the_rule_and_the_chunk_size_are_found() {
        let (chunk, what) = described(|row, right| if row < 40 { right[row % 16] } else { right[row] }).unwrap();
        assert_eq!(
            (chunk, what.as_str()),
            (Some(16), "starts again at 0 in rows 16-31, and in rows 32-39. That fits chunks of 16 rows")
        );
        let (chunk, what) = described(|row, right| if row < 16 { right[row] } else { [row as i64 - 18; 3] }).unwrap();
        assert!(
            chunk == Some(16)
                && what.starts_with(
                    "uses the formula of a decode step, the row's number -18, on all planes from row 16 on"
                )
        );
    }

    #[test]
    fn a_mistake_in_a_picture_or_in_decoding_has_no_chunk_size() {
        let swapped = described(|row, right| [right[row][0], right[row][2], right[row][1]]);
        assert_eq!(swapped, Some((None, "has the planes (t, w, h) for (t, h, w) from row 6 on".into())));
        let restarted = described(|row, right| if row < 40 { right[row] } else { [row as i64 - 40; 3] });
        assert_eq!(restarted, Some((None, "starts again at 0 in the decode steps".into())));
    }

    #[test]
    fn positions_that_follow_no_rule_are_not_described() {
        assert_eq!(described(|row, right| right[row]), None);
        assert_eq!(described(|row, _| [(row * row * 7919 % 101) as i64; 3]), None);
    }
}
