//! Checks one of the engine's tensors against the checkpoint's, and says how it differs.

use std::collections::BTreeSet;

use tch::{Kind, Tensor};

use super::conversion::Change;
use crate::tensors::to_host;

/// Quantisers that weigh values by importance, and scales that are quantised too, miss plain rounding's error by this.
const ROOM: f64 = 2.0;
const ROOM_FOR_ONE_ROW: f64 = 2.5;
/// Unrelated weights are off by 1.4 and zeros by 1, so no type may explain that much.
const MOST: f64 = 0.8;
const LEAST: f64 = 1e-6;
const ROWS_AT_ONCE: i64 = 4096;
const SAMPLE: i64 = 8;

pub struct Checked {
    /// The engine's values in the checkpoint's layout, if they can be brought into it.
    pub values: Option<Tensor>,
    pub problem: Option<String>,
}

impl Checked {
    pub fn unusable(problem: String) -> Self {
        Self { values: None, problem: Some(problem) }
    }
}

/// A checkpoint's tensor, and how far a type may move each of its rows.
pub struct Target {
    shape: Vec<i64>,
    kind: String,
    rows: Tensor,
    total: f64,
    row_limits: Tensor,
}

impl Target {
    pub fn new(values: &Tensor, kind: Option<&str>) -> Self {
        let (rows, is_matrix) = (as_rows(values), values.dim() > 1);
        let parts =
            rows.split(ROWS_AT_ONCE, 0).into_iter().map(|rows| allowed(&rows.to_kind(Kind::Float), kind, is_matrix));
        let allowed = Tensor::cat(&Vec::from_iter(parts), 0);
        let total = overall(&allowed);
        let kind = kind.unwrap_or(if is_matrix { "4-bit rounding" } else { "8-bit rounding" }).into();
        Self { shape: values.size(), kind, rows, total, row_limits: allowed.clamp_min(total) * ROOM_FOR_ONE_ROW }
    }

    fn errors(&self, values: &Tensor) -> Tensor {
        let pairs = as_rows(values).split(ROWS_AT_ONCE, 0).into_iter().zip(self.rows.split(ROWS_AT_ONCE, 0));
        Tensor::cat(&Vec::from_iter(pairs.map(|(ours, theirs)| rms(&(ours - theirs)))), 0)
    }

    fn fits(&self, values: &Tensor) -> bool {
        let errors = self.errors(values);
        overall(&errors) <= self.total && all(&errors.le_tensor(&self.row_limits))
    }

    /// What is wrong with values that no known change makes fit.
    fn describe(&self, values: &Tensor) -> String {
        if !all(&values.isfinite()) {
            return "holds NaN or Inf".into();
        }
        let (ours, theirs, kind) = (as_rows(values), self.rows.to_kind(Kind::Float), &self.kind);
        let reordered = match values.dim() {
            1 => (overall(&(ours.sort(-1, false).0 - theirs.sort(-1, false).0)) <= self.total).then_some("values"),
            _ if self.is_reordered(&ours, &theirs) => Some("rows"),
            _ => self.is_reordered(&ours.tr(), &theirs.tr()).then_some("columns"),
        };
        if let Some(what) = reordered {
            return format!("is permuted: its {what} are in another order");
        }
        let errors = self.errors(values);
        if overall(&errors) <= self.total {
            let wrong: Vec<i64> = to_host(&errors.gt_tensor(&self.row_limits).nonzero());
            return format!(
                "is further off than {kind} explains in {} of its rows, from row {}",
                wrong.len(),
                wrong[0]
            );
        }
        let [off, explained] = [overall(&errors), self.total].map(|error| 100.0 * error / overall(&theirs).max(1e-30));
        format!("is off by {off:.1}%, where {kind} explains {explained:.1}%")
    }

    /// Whether the rows that are furthest off are each another row of the checkpoint.
    fn is_reordered(&self, ours: &Tensor, theirs: &Tensor) -> bool {
        let limit = ROOM_FOR_ONE_ROW * self.total;
        let (errors, rows) = rms(&(ours - theirs)).topk(SAMPLE.min(ours.size()[0]), 0, true, true);
        let worst = to_host::<f64>(&errors).into_iter().zip(to_host::<i64>(&rows)).filter(|&(error, _)| error > limit);
        let source = |(error, row): (f64, i64)| {
            let (distance, nearest) = rms(&(theirs - ours.get(row))).min_dim(0, false);
            (distance.double_value(&[]) <= limit.min(error / 2.0)).then(|| nearest.int64_value(&[]))
        };
        let sources: Option<Vec<i64>> = worst.map(source).collect();
        sources.is_some_and(|sources| sources.len() > 1 && BTreeSet::from_iter(&sources).len() == sources.len())
    }
}

pub fn check(stored: &Tensor, target: &Target, changes: &[Change], head_size: Option<i64>) -> Checked {
    let (found, wanted) = (axes(&stored.size()), axes(&target.shape));
    let stored = match (&found[..], &wanted[..]) {
        _ if found == wanted => stored.reshape(&target.shape),
        // A padded vocabulary.
        (&[rows, width], &[fewer, same]) if width == same && rows > fewer && 10 * fewer > 9 * rows => {
            stored.reshape([rows, width]).narrow(0, 0, fewer).reshape(&target.shape)
        }
        (&[rows, columns], _) if wanted == [columns, rows] => {
            let values = undone(&stored.reshape([rows, columns]).tr().reshape(&target.shape), changes);
            let values = target.fits(&values).then(|| values.contiguous());
            return Checked { values, problem: Some("is transposed".into()) };
        }
        _ => {
            return Checked::unusable(format!(
                "has shape {:?}, where the checkpoint has {:?}",
                stored.size(),
                target.shape
            ));
        }
    };
    let values = undone(&stored, changes);
    if target.fits(&values) {
        return Checked { values: Some(values.contiguous()), problem: None };
    }
    match mend(&stored, &values, target, changes, head_size) {
        Some((values, problem)) => Checked { values: Some(values.contiguous()), problem: Some(problem.into()) },
        None => Checked::unusable(target.describe(&values)),
    }
}

/// Tries to undo each of the usual mistakes. `values` is `stored` read in the right way.
fn mend(
    stored: &Tensor,
    values: &Tensor,
    target: &Target,
    changes: &[Change],
    head_size: Option<i64>,
) -> Option<(Tensor, &'static str)> {
    const INTERLEAVED: &str =
        "is permuted: each head's halves are interleaved, as for a rope that rotates neighbouring pairs";
    let tried = |values: Tensor, problem| target.fits(&values).then_some((values, problem));
    let without = |skipped: &Change| Vec::from_iter(changes.iter().copied().filter(|change| change != skipped));
    (changes.iter().find_map(|skipped| tried(undone(stored, &without(skipped)), skipped.if_skipped())))
        .or_else(|| tried(Change::Interleave(head_size?).undo(values), INTERLEAVED))
        .or_else(|| tried(values - 1.0, "is shifted by 1: every value is 1 too high"))
        .or_else(|| tried(values + 1.0, "is shifted by 1: every value is 1 too low"))
        .or_else(|| {
            let (rows, columns) = stored.size2().ok()?;
            tried(undone(&stored.reshape([columns, rows]).tr(), changes), "is transposed")
        })
}

fn undone(values: &Tensor, changes: &[Change]) -> Tensor {
    changes.iter().fold(values.shallow_clone(), |values, change| change.undo(&values))
}

/// Each row's root-mean-square error, from the step of a grid that just spans each block.
fn allowed(rows: &Tensor, kind: Option<&str>, is_matrix: bool) -> Tensor {
    let (count, width) = (rows.size()[0], rows.size()[1]);
    let (bits, block) = match kind {
        // Any of the wider types may have passed through f16.
        Some("F64" | "F32" | "F16") => return rms(rows) / 2048.0 + LEAST,
        Some("BF16") => return rms(rows) / 256.0 + LEAST,
        Some(kind) => {
            (kind.chars().find_map(|c| c.to_digit(10)).unwrap_or(8), if width % 32 == 0 { 32 } else { width })
        }
        None => (if is_matrix { 4 } else { 8 }, width),
    };
    let steps = rows.abs().reshape([count, -1, block]).amax(-1, false) / f64::from(1 << bits) * 2.0;
    (rms(&steps) * (ROOM / 12_f64.sqrt())).minimum(&(rms(rows) * MOST)) + LEAST
}

fn as_rows(values: &Tensor) -> Tensor {
    if values.dim() > 1 { values.flatten(1, -1) } else { values.reshape([1, -1]) }
}

fn axes(shape: &[i64]) -> Vec<i64> {
    shape.iter().copied().filter(|&size| size != 1).collect()
}

/// Of each row.
fn rms(rows: &Tensor) -> Tensor {
    rows.square().mean_dim(-1, false, Kind::Float).sqrt()
}

fn overall(values: &Tensor) -> f64 {
    rms(&values.flatten(0, -1)).double_value(&[])
}

fn all(flags: &Tensor) -> bool {
    flags.all().int64_value(&[]) != 0
}
