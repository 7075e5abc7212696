//! The errors at one layer of a mixture, grouped by the experts that the rows were sent to.

use std::collections::BTreeMap;

use layerbisect_dump::Tap;
use serde::Serialize;

use super::RowKind;
use crate::spread;
use crate::words::{count, ranges};

/// An expert is wrong only if this share of its rows is. The others may give it too little weight for that to show.
const WRONG_SHARE: f64 = 0.6;
/// And only if the wrong experts hold this share of the wrong rows.
const COVERED_SHARE: f64 = 0.8;
/// And only if some healthy expert would hold as many of them less often than this.
const CHANCE: f64 = 0.01;

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ByExpert {
    pub tap: Tap,
    /// The experts whose rows, and hardly any others, are wrong. Empty if the error follows no expert.
    pub wrong: Vec<usize>,
    /// Each expert that some row was sent to, in order.
    pub groups: Vec<ExpertRows>,
}

#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ExpertRows {
    pub expert: usize,
    pub rows: usize,
    pub wrong_rows: usize,
    /// Of those rows' errors.
    pub median: f64,
}

/// One row that was compared.
pub(crate) struct RoutedRow {
    pub experts: Vec<usize>,
    pub kind: Option<RowKind>,
    pub error: f32,
    pub is_wrong: bool,
}

impl ByExpert {
    pub(crate) fn new(tap: Tap, rows: &[RoutedRow]) -> Self {
        let groups = groups(rows.iter());
        let wrong = wrong_experts(rows, groups.len());
        Self { tap, wrong, groups }
    }

    /// Such as "the rows of expert 5", if the error follows some experts.
    pub fn shape(&self) -> Option<String> {
        match &self.wrong[..] {
            [] => None,
            [expert] => Some(format!("the rows of expert {expert}")),
            several => Some(format!("the rows of experts {}", ranges(several).replace(',', ", "))),
        }
    }

    pub(crate) fn sentence(&self) -> String {
        let Some(shape) = self.shape() else {
            return format!("The error at {} follows none of the {}.", self.tap, count(self.groups.len(), "expert"));
        };
        let of_wrong = self.groups.iter().filter(|group| self.wrong.contains(&group.expert));
        let (wrong, rows) = of_wrong.fold((0, 0), |(wrong, rows), group| (wrong + group.wrong_rows, rows + group.rows));
        format!("The error at {} is in {shape}: {wrong} of those {rows} are wrong, and hardly any other.", self.tap)
    }
}

fn groups<'a>(rows: impl Iterator<Item = &'a RoutedRow>) -> Vec<ExpertRows> {
    let mut by_expert: BTreeMap<usize, Vec<&RoutedRow>> = BTreeMap::new();
    for row in rows {
        row.experts.iter().for_each(|&expert| by_expert.entry(expert).or_default().push(row));
    }
    let group = |(expert, rows): (usize, Vec<&RoutedRow>)| ExpertRows {
        expert,
        rows: rows.len(),
        wrong_rows: rows.iter().filter(|row| row.is_wrong).count(),
        median: spread(rows.iter().map(|row| row.error)).median,
    };
    by_expert.into_iter().map(group).collect()
}

/// Takes the expert that best parts the wrong rows from the right ones, and goes on with the rows that it doesn't have.
fn wrong_experts(rows: &[RoutedRow], experts: usize) -> Vec<usize> {
    let count_wrong = |rows: &[&RoutedRow]| rows.iter().filter(|row| row.is_wrong).count();
    let mut left: Vec<&RoutedRow> = rows.iter().collect();
    let (all_wrong, mut found) = (count_wrong(&left), Vec::new());
    loop {
        let gain = |group: &ExpertRows| 2 * group.wrong_rows as i64 - group.rows as i64;
        let mut groups = groups(left.iter().copied());
        groups.sort_by_key(|group| -gain(group));
        let best = match &groups[..] {
            [] => break,
            [best, next, ..] if gain(best) == gain(next) && is_twin(&left, best, next) => break,
            [best, ..] => best,
        };
        let by_chance = chance_of_a_wrong_row(&left, best).powf(gain(best) as f64);
        if (best.wrong_rows as f64) < WRONG_SHARE * best.rows as f64 || by_chance * experts as f64 > CHANCE {
            break;
        }
        found.push(best.expert);
        left.retain(|row| !row.experts.contains(&best.expert));
    }
    found.sort_unstable();
    if count_wrong(&left) as f64 > (1.0 - COVERED_SHARE) * all_wrong as f64 { Vec::new() } else { found }
}

/// A picture's rows tend to share their experts, and a wrong mask can spoil them all. So each of a group's wrong rows
/// is set beside the rows of its own kind. Gives the geometric mean of the shares of those that are wrong.
fn chance_of_a_wrong_row(rows: &[&RoutedRow], group: &ExpertRows) -> f64 {
    let kinds = [Some(RowKind::Text), Some(RowKind::Image), Some(RowKind::AfterImage), None];
    let part_of = |kind| {
        let of_kind = rows.iter().filter(move |row| row.kind == kind);
        let wrong = of_kind.clone().filter(|row| row.is_wrong);
        let own = wrong.clone().filter(|row| row.experts.contains(&group.expert)).count();
        (wrong.count() as f64 / of_kind.count().max(1) as f64).powf(own as f64 / group.wrong_rows as f64)
    };
    kinds.into_iter().map(part_of).product()
}

/// Whether two experts have the same wrong rows, so that nothing tells which of them is at fault.
fn is_twin(rows: &[&RoutedRow], a: &ExpertRows, b: &ExpertRows) -> bool {
    rows.iter().filter(|row| row.is_wrong).all(|row| row.experts.contains(&a.expert) == row.experts.contains(&b.expert))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each pair of 8 experts gets two rows.
    fn wrong_among(is_wrong: impl Fn(usize, &[usize]) -> bool) -> Vec<usize> {
        let pairs = (0..8).flat_map(|a| (0..a).flat_map(move |b| [[a, b]; 2]));
        let row = |(row, pair): (usize, [usize; 2])| RoutedRow {
            experts: pair.into(),
            kind: None,
            error: 0.0,
            is_wrong: is_wrong(row, &pair),
        };
        wrong_experts(&pairs.enumerate().map(row).collect::<Vec<_>>(), 8)
    }

    #[test]
    fn the_experts_that_hold_the_wrong_rows_are_named() {
        assert_eq!(wrong_among(|row, pair| pair.contains(&5) || row == 0), [5]);
        assert_eq!(wrong_among(|_, pair| pair.contains(&2) || pair.contains(&3)), [2, 3]);
    }

    #[test]
    fn an_error_that_follows_no_expert_names_none() {
        assert!(wrong_among(|_, _| true).is_empty());
        assert!(wrong_among(|row, _| row % 3 == 0).is_empty());
        assert!(wrong_among(|row, _| row == 7).is_empty());
    }

    #[test]
    fn an_expert_that_takes_a_whole_picture_is_blamed_only_if_its_text_rows_are_wrong_too() {
        let blamed = |is_wrong: fn(&RoutedRow) -> bool| {
            let routed = |row: usize| {
                let (kind, first) = if row < 40 { (RowKind::Image, 7) } else { (RowKind::AfterImage, 4 + row % 4) };
                let row = RoutedRow { experts: vec![first, row % 3], kind: Some(kind), error: 0.0, is_wrong: false };
                RoutedRow { is_wrong: is_wrong(&row), ..row }
            };
            wrong_experts(&Vec::from_iter((0..80).map(routed)), 8)
        };
        assert!(blamed(|row| row.kind == Some(RowKind::Image)).is_empty());
        assert_eq!(blamed(|row| row.experts.contains(&7)), [7]);
    }
}
