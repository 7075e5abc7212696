//! Which rows are wrong. The shape of the error along the prompt says a lot about its cause.

use layerbisect_dump::Tap;
use serde::Serialize;

use crate::{RowKind, RowLayout, spread};

/// A row this many times above the noise is wrong on its own; a lower one only among wrong neighbours.
const STANDS_ALONE: f32 = 4.0;
/// Rope, masks and scores have no effect on row 0 and little on the next few, so such an onset is still uniform.
const OPENING_ROWS: usize = 3;
/// How many rows on each side of a suspected chunk boundary are weighed against each other.
const EDGE_ROWS: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    Uniform,
    GrowsWithPosition,
    FromRow,
    ImageRows,
    AfterImage,
    ChunkBoundary,
    DecodeOnly,
    IsolatedRows,
}

impl RowLayout {
    /// The first wrong row of `tap` and the pattern of all of them, or None if no error is above `noise`.
    ///
    /// `noise` is a level that few healthy rows exceed. Rows whose error is NaN are passed over.
    pub fn classify(&self, tap: Tap, errors: &[f32], noise: f32) -> Option<(usize, Pattern)> {
        self.classify_against(tap, errors, &vec![noise; errors.len()])
    }

    /// As [`classify`](Self::classify), with a level of noise for each row.
    pub(crate) fn classify_against(&self, tap: Tap, errors: &[f32], noise: &[f32]) -> Option<(usize, Pattern)> {
        let rows = WrongRows { errors, noise };
        let first = rows.first()?;
        let pattern = match tap.site.is_per_token() {
            _ if tap.decode => Pattern::DecodeOnly,
            true => self.prompt_pattern(rows, first),
            false => Pattern::ImageRows,
        };
        Some((first, pattern))
    }

    fn prompt_pattern(&self, rows: WrongRows, first: usize) -> Pattern {
        let end = rows.errors.len();
        let opens_wrong = first <= OPENING_ROWS || rows.errors[..first].iter().all(|error| error.is_nan());
        let on_chunk_edge = first > 0 && self.chunk.is_some_and(|chunk| chunk > 1 && first.is_multiple_of(chunk));
        let by_picture = self.picture_pattern(rows, first);
        let by_chunk = rows.flares_every(first) || on_chunk_edge && rows.share(first..first + EDGE_ROWS) > 0.5;
        match by_picture {
            Some(pattern) if self.is_picture_edge(first) => pattern,
            _ if by_chunk => Pattern::ChunkBoundary,
            Some(pattern) => pattern,
            None if rows.share(first..end) < 0.25 || !opens_wrong && first + 1 == end => Pattern::IsolatedRows,
            None if rows.grows() && (opens_wrong || rows.creeps_in(first)) => Pattern::GrowsWithPosition,
            None if opens_wrong || first < end / 10 && rows.creeps_in(first) => Pattern::Uniform,
            None => Pattern::FromRow,
        }
    }

    /// Whether a picture begins or ends at `row`, give or take its markers.
    fn is_picture_edge(&self, row: usize) -> bool {
        let near = self.kinds.get(row.saturating_sub(2)..self.kinds.len().min(row + 2)).unwrap_or_default();
        let last = self.kinds.iter().rposition(|&kind| kind == RowKind::Image);
        near.contains(&RowKind::Text) && near.contains(&RowKind::Image)
            || last.is_some_and(|last| row.abs_diff(last) <= 3)
    }

    fn picture_pattern(&self, rows: WrongRows, first: usize) -> Option<Pattern> {
        let start = self.kinds.iter().position(|&kind| kind == RowKind::Image)?;
        let of_kind = |kind| (first..self.kinds.len()).filter(move |&row| self.kinds[row] == kind);
        let (image, after) = (rows.typical(of_kind(RowKind::Image)), rows.typical(of_kind(RowKind::AfterImage)));
        let follows_image = self.kinds.get(first.saturating_sub(3)..=first)?.contains(&RowKind::Image)
            && self.kinds[first] == RowKind::AfterImage;
        // A picture's opening marker may already have its positions.
        let begins_with_image = (start.saturating_sub(1).max(2)..=start + 2).contains(&first) || first == start;
        if follows_image && rows.share(of_kind(RowKind::AfterImage)) >= 0.5 && (after >= image || first > start + 3) {
            Some(Pattern::AfterImage)
        } else if rows.share(of_kind(RowKind::Image)) < 0.25 {
            None
        } else {
            (begins_with_image || first >= start && image > 3.0 * after).then_some(Pattern::ImageRows)
        }
    }
}

#[derive(Clone, Copy)]
struct WrongRows<'a> {
    errors: &'a [f32],
    noise: &'a [f32],
}

impl WrongRows<'_> {
    fn first(self) -> Option<usize> {
        let end = self.errors.len();
        let mut wrong = (0..end).filter(|&row| self.errors[row] > self.noise[row]);
        let is_clear =
            |&row: &usize| self.errors[row] > STANDS_ALONE * self.noise[row] || self.share(row..end.min(row + 6)) > 0.8;
        wrong.clone().find(is_clear).or_else(|| wrong.next())
    }

    fn present(self, rows: impl Iterator<Item = usize>) -> impl Iterator<Item = f32> {
        rows.filter_map(move |row| self.errors.get(row).copied()).filter(|error| !error.is_nan())
    }

    /// The share of `rows` that are wrong.
    fn share(self, rows: impl Iterator<Item = usize>) -> f32 {
        let present = rows.filter(|&row| self.errors.get(row).is_some_and(|error| !error.is_nan()));
        let is_wrong = |row: usize| u32::from(self.errors[row] > self.noise[row]);
        let (wrong, all) = present.fold((0, 0), |(wrong, all), row| (wrong + is_wrong(row), all + 1));
        wrong as f32 / all.max(1) as f32
    }

    fn typical(self, rows: impl Iterator<Item = usize>) -> f32 {
        spread(self.present(rows)).median as f32
    }

    fn mean(self, rows: impl Iterator<Item = usize>) -> f32 {
        let (sum, count) = self.present(rows).fold((0.0, 0.0), |(sum, count), error| (sum + error, count + 1.0));
        sum / f32::max(count, 1.0)
    }

    /// Whether each third of the prompt is clearly worse than the one before.
    fn grows(self) -> bool {
        let third = self.errors.len() / 3;
        let [early, middle, late] = [0, 1, 2].map(|part| self.typical(part * third..(part + 1) * third));
        third >= 4 && middle > 1.15 * early && late > 1.15 * middle && late > 2.0 * early
    }

    /// Whether the error was already near its level at `first` before it, and only crossed the noise there.
    fn creeps_in(self, first: usize) -> bool {
        3.0 * self.typical(first.saturating_sub(8)..first) > self.mean(first..first + EDGE_ROWS)
    }

    /// Whether the error jumps at the multiples of `period`, as it does when each chunk starts wrongly.
    fn flares_every(self, period: usize) -> bool {
        if period <= OPENING_ROWS || self.creeps_in(period) {
            return false;
        }
        let end = self.errors.len();
        let after = |edge: usize| self.mean(edge..edge + EDGE_ROWS.min(period / 2));
        let before = |edge: usize| self.mean(edge - period / 2..edge);
        let edges: Vec<_> = (2 * period..end).step_by(period).collect();
        if edges.is_empty() {
            // One boundary only: a lost state shows as several wrong rows that then fade.
            return end > period + 4 * EDGE_ROWS
                && after(period) > (2.0 * self.typical(period..end)).max(self.noise[period]);
        }
        let flares = edges.iter().filter(|&&edge| after(edge) > (1.4 * before(edge)).max(self.noise[edge])).count();
        3 * flares >= 2 * edges.len()
    }
}
