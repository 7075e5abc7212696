//! Which rows of a step are wrong, in words.

use std::ops::Range;

use layerbisect_compare::{RowKind, RowLayout};
use layerbisect_dump::Tap;

/// A pattern must hold this share of the wrong rows, and this share of its own rows must be wrong.
const MOSTLY: f64 = 0.85;

/// So many rows at the start are spared by any mistake in the rope or the mask.
const OPENING_ROWS: usize = 3;

/// Such as "from row 128 on". None if all rows are wrong, or the `wrong` ones follow no pattern.
pub fn pattern(tap: Tap, wrong: &[usize], present: Range<usize>, layout: &RowLayout) -> Option<String> {
    if tap.decode {
        return Some("only in decode steps".into());
    }
    let (first, last) = (*wrong.first()?, *wrong.last()?);
    let fits = |has: &dyn Fn(usize) -> bool| {
        let (held, own) =
            (wrong.iter().filter(|&&row| has(row)).count() as f64, present.clone().filter(|&row| has(row)).count());
        held >= MOSTLY * wrong.len().max(own) as f64 && own + OPENING_ROWS < present.len()
    };
    let is_image = |row: usize| tap.site.is_per_token() && layout.kinds.get(row) == Some(&RowKind::Image);
    let period = wrong.get(1).map(|second| second - first).filter(|&period| period > 1 && wrong.len() > 2);
    match period {
        _ if fits(&is_image) => Some("only in the image rows".into()),
        Some(period) if fits(&|row| row >= first && (row - first).is_multiple_of(period)) => {
            Some(match first % period {
                0 => format!("at each multiple of {period}"),
                _ => format!("in one row of every {period}, from row {first} on"),
            })
        }
        _ if wrong.len() == 1 => Some(format!("only in row {first}")),
        _ if present.end - last <= OPENING_ROWS && fits(&|row| row >= first) => Some(format!("from row {first} on")),
        _ if fits(&|row| (first..=last).contains(&row)) => Some(match is_image(first) && is_image(last) {
            true => format!("only in the image rows {first}-{last}"),
            false => format!("only in rows {first}-{last}"),
        }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use layerbisect_dump::Site;

    use super::*;

    #[test]
    fn patterns_are_named_and_scattered_rows_are_not() {
        let kinds = [vec![RowKind::Text; 10], vec![RowKind::Image; 30], vec![RowKind::AfterImage; 60]].concat();
        let layout = RowLayout { kinds, chunk: None };
        let of = |wrong: Vec<usize>| pattern(Site::FinalNorm.into(), &wrong, 0..100, &layout);
        assert_eq!(of((64..100).collect()).unwrap(), "from row 64 on");
        assert_eq!(of(vec![32, 64, 96]).unwrap(), "at each multiple of 32");
        assert_eq!(of((10..40).collect()).unwrap(), "only in the image rows");
        assert_eq!(of((25..40).collect()).unwrap(), "only in the image rows 25-39");
        assert_eq!(of((1..100).collect()), None);
        assert_eq!(of(vec![3, 17, 18, 60, 91]), None);
    }
}
