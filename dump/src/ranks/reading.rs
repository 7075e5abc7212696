//! The ways in which one tap's shares may fit together, and how close each comes to the reference.

use ndarray::{Array2, ArrayView2, Axis, concatenate, s};

use super::{Share, Shares};
use crate::scan::Contents;
use crate::{Part, Site, Tap, Tensor};

/// Copies differ by less than this through rounding, and partial sums by more.
const ALIKE: f64 = 0.1;

/// No row counts as more wrong than this, so that NaN and one huge row can't decide.
const LARGEST_ERROR: f64 = 2.0;

/// How many ranks make one whole, in each of the ways that a tap can be split. The wholes are copies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Reading {
    pub column_shards: usize,
    pub row_shards: usize,
    pub summed: usize,
    /// Whether the shards of the rows are on ranks that lie apart, and not on neighbours.
    pub is_strided: bool,
}

/// What some ranks make together.
#[derive(Clone)]
pub(super) struct Whole {
    pub ranks: Vec<usize>,
    values: Values,
    residual: Option<Array2<f32>>,
    calls: Vec<usize>,
}

#[derive(Clone)]
enum Values {
    /// Most taps are equal on all ranks, and are never copied.
    Stored(Tensor),
    Joined(Array2<f32>),
}

pub(super) struct Joiner<'a> {
    tap: Tap,
    shares: &'a [Share],
    expected: Option<&'a Tensor>,
    /// The reference's, or that of a tap which must be as wide.
    width: Option<usize>,
    /// The rows of each call without padding, if any rank has them all.
    fed: &'a [usize],
}

impl Whole {
    pub fn equals(&self, other: &Self) -> bool {
        match (&self.values, &other.values) {
            (Values::Stored(own), Values::Stored(other)) => is_same(own, other),
            (Values::Joined(own), Values::Joined(other)) => own == other,
            _ => false,
        }
    }
}

impl<'a> Joiner<'a> {
    pub fn new(tap: Tap, all: &'a Shares, reference: Option<&'a Contents>) -> Self {
        let counted = [Site::Ids, Site::Positions].into_iter().filter_map(|site| all.get(&site.tap(tap.decode)));
        let fed = counted
            .filter(|shares| are_equal(shares) && tap.site.is_per_token())
            .map(|shares| &shares[0].calls[..])
            .next();
        let of_reference = |tap: Tap| reference?.tensor(tap);
        let stand_in =
            if matches!(tap.site, Site::Layer(_, Part::Attn | Part::Mlp)) { Site::FinalNorm } else { tap.site };
        let width = [tap, stand_in.into()].into_iter().find_map(|tap| stated_width(of_reference(tap)?));
        Self { tap, shares: &all[&tap], expected: of_reference(tap), width, fed: fed.unwrap_or_default() }
    }

    pub fn origin(&self) -> &str {
        self.shares[0].tensor.origin()
    }

    pub fn has_equal_shares(&self) -> bool {
        are_equal(self.shares)
    }

    pub fn has_reference(&self) -> bool {
        self.expected.is_some()
    }

    /// The readings that the sizes allow. There is one if the ranks have equal copies.
    pub fn readings(&self) -> Result<Vec<Reading>, String> {
        let (ranks, own) = (self.shares.len(), self.width_of(&self.shares[0].tensor));
        let may_have_columns = ranks > 1 && !self.tap.site.is_integer() && self.tap.site != Site::Pixels;
        let column_shards = self.width.filter(|_| may_have_columns).map_or(1, |width| width.div_ceil(own));
        if !ranks.is_multiple_of(column_shards) {
            let width = self.width.unwrap_or_default();
            return Err(format!(
                "has rows of {own} on {ranks} ranks, which don't make up rows of {width}; dump every rank"
            ));
        }
        let (left, plain) =
            (ranks / column_shards, Reading { column_shards, row_shards: 1, summed: 1, is_strided: false });
        if self.has_equal_shares() {
            return Ok(vec![plain]);
        }
        let can_sum = matches!(self.tap.site, Site::Embed | Site::Layer(_, Part::Attn | Part::Mlp | Part::Out));
        let mut readings = Vec::new();
        for row_shards in [1].into_iter().chain(self.row_shards(left)) {
            for summed in divisors(left / row_shards).filter(|&summed| can_sum || summed == 1) {
                readings.push(Reading { row_shards, summed, ..plain });
                if 1 < row_shards && row_shards < left {
                    readings.push(Reading { row_shards, summed, is_strided: true, ..plain });
                }
            }
        }
        Ok(readings)
    }

    /// None if the shares don't fit together in this way.
    pub fn wholes(&self, reading: Reading) -> Option<Vec<Whole>> {
        let is_sum = reading.summed > 1;
        let whole = |share: &Share| Whole {
            ranks: vec![share.rank],
            values: Values::Stored(share.tensor.clone()),
            residual: share.residual.as_ref().filter(|_| is_sum).and_then(|residual| self.rows_of(residual)),
            calls: share.calls.clone(),
        };
        let wholes = self.shares.iter().map(whole).collect();
        let wholes =
            self.in_groups(wholes, reading.column_shards, false, |parts, _| concatenate(Axis(1), parts).ok())?;
        let wholes =
            self.in_groups(wholes, reading.row_shards, reading.is_strided, |parts, calls| self.by_call(parts, calls))?;
        wholes.len().is_multiple_of(reading.summed).then_some(())?;
        if is_sum { wholes.chunks(reading.summed).map(|parts| self.sum(parts)).collect() } else { Some(wholes) }
    }

    /// Each with its distance from the reference, the closest first.
    pub fn ranked(&self, wholes: Vec<Whole>) -> Vec<(f64, Whole)> {
        let differ = wholes.iter().any(|whole| !whole.equals(&wholes[0]));
        let expected = self.expected.filter(|_| differ).and_then(|expected| self.rows_of(expected));
        let error = |whole: &Whole| Some(self.distance(expected.as_ref()?, &self.rows(whole)?));
        let mut ranked: Vec<_> = wholes.into_iter().map(|whole| (error(&whole).unwrap_or(0.0), whole)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked
    }

    /// The mean distance of a reading's wholes from the reference.
    pub fn error(&self, reading: Reading) -> Option<f64> {
        let (expected, wholes) = (self.rows_of(self.expected?)?, self.wholes(reading)?);
        let errors = wholes.iter().map(|whole| Some(self.distance(&expected, &self.rows(whole)?)));
        Some(errors.sum::<Option<f64>>()? / wholes.len() as f64)
    }

    /// How far the ranks differ in what should be equal under this reading: all of the tap, or else the residual.
    pub fn disagreement(&self, reading: Reading) -> Option<f64> {
        let copies: Option<Vec<_>> = match reading.summed {
            1 => self.wholes(reading)?.iter().map(|whole| self.rows(whole)).collect(),
            summed => self.shares[..summed].iter().map(|share| self.rows_of(share.residual.as_ref()?)).collect(),
        };
        let copies = copies?;
        copies.iter().map(|copy| self.distance(&copies[0], copy)).reduce(f64::max)
    }

    pub fn tensor(&self, whole: &Whole) -> Tensor {
        let origin = self.origin().to_owned();
        match &whole.values {
            Values::Stored(tensor) => tensor.clone(),
            Values::Joined(rows) if self.tap.site == Site::Positions => {
                Tensor::of_array(rows.t().into_dyn(), true, origin)
            }
            Values::Joined(rows) => Tensor::of_array(rows.view().into_dyn(), self.tap.site.is_integer(), origin),
        }
    }

    /// The fewest of `ranks` that have all rows between them, unless one has.
    fn row_shards(&self, ranks: usize) -> Option<usize> {
        let rows = |tensor: &Tensor| self.rows_of(tensor).map_or(0, |rows| rows.nrows());
        let needed = if self.fed.is_empty() { rows(self.expected?) } else { self.fed.iter().sum() };
        let most = self.shares.iter().map(|share| rows(&share.tensor)).max()?;
        divisors(ranks).find(|count| count * most >= needed).filter(|&count| count > 1)
    }

    fn in_groups(
        &self,
        wholes: Vec<Whole>,
        size: usize,
        is_strided: bool,
        join: impl Fn(&[ArrayView2<f32>], &[&[usize]]) -> Option<Array2<f32>>,
    ) -> Option<Vec<Whole>> {
        if size == 1 {
            return Some(wholes);
        }
        let groups = Some(wholes.len() / size).filter(|groups| groups * size == wholes.len())?;
        let group = |group: usize| {
            let place = |member| if is_strided { group + member * groups } else { group * size + member };
            let members: Vec<&Whole> = (0..size).map(|member| &wholes[place(member)]).collect();
            let calls: Vec<&[usize]> = members.iter().map(|member| &member.calls[..]).collect();
            let joined =
                |parts: Option<Vec<Array2<f32>>>| join(&Vec::from_iter(parts?.iter().map(|part| part.view())), &calls);
            Some(Whole {
                ranks: members.iter().flat_map(|member| member.ranks.clone()).collect(),
                values: Values::Joined(joined(members.iter().map(|member| self.rows(member)).collect())?),
                residual: joined(members.iter().map(|member| member.residual.clone()).collect()),
                calls: members[0].calls.clone(),
            })
        };
        (0..groups).map(group).collect()
    }

    /// Each call's rows are dealt out to the ranks anew, and may be padded to do so evenly.
    fn by_call(&self, parts: &[ArrayView2<f32>], calls: &[&[usize]]) -> Option<Array2<f32>> {
        if calls[0].is_empty() || calls.iter().any(|own| own.len() != calls[0].len()) {
            return concatenate(Axis(0), parts).ok();
        }
        let (mut pieces, mut rests) = (Vec::new(), parts.to_vec());
        for call in 0..calls[0].len() {
            let mut wanted = if self.fed.len() == calls[0].len() { self.fed[call] } else { usize::MAX };
            for (rest, own) in rests.iter_mut().zip(calls) {
                let (piece, later) = rest.split_at(Axis(0), own[call].min(rest.nrows()));
                let kept = piece.nrows().min(wanted);
                pieces.push(piece.slice_move(s![..kept, ..]));
                (*rest, wanted) = (later, wanted - kept);
            }
        }
        concatenate(Axis(0), &pieces).ok()
    }

    /// None for parts that look like copies.
    fn sum(&self, parts: &[Whole]) -> Option<Whole> {
        let mut total = self.rows(&parts[0])?;
        let own = |part: &Whole| {
            let rows = self.rows(part).filter(|rows| rows.dim() == total.dim())?;
            Some(
                part.residual
                    .iter()
                    .filter(|residual| residual.dim() == total.dim())
                    .fold(rows, |rows, residual| rows - residual),
            )
        };
        let addends = parts.iter().map(own).collect::<Option<Vec<_>>>()?;
        addends.iter().any(|addend| self.distance(&addends[0], addend) > ALIKE).then_some(())?;
        addends[1..].iter().for_each(|addend| total += addend);
        let ranks = parts.iter().flat_map(|part| part.ranks.clone()).collect();
        Some(Whole { ranks, values: Values::Joined(total), residual: None, calls: Vec::new() })
    }

    /// The mean of the rows' relative errors. One row alone is the last.
    fn distance(&self, expected: &Array2<f32>, found: &Array2<f32>) -> f64 {
        let skipped = if found.nrows() == 1 { expected.nrows().saturating_sub(1) } else { 0 };
        let errors = expected.outer_iter().skip(skipped).zip(found.outer_iter()).map(|(expected, found)| {
            let pairs = expected.iter().zip(found).map(|(&expected, &found)| (f64::from(expected), f64::from(found)));
            let (difference, size) = pairs.fold((0.0, 0.0), |sums, (a, b)| (sums.0 + (a - b).powi(2), sums.1 + a * a));
            match difference == 0.0 {
                true => 0.0,
                false if self.tap.site.is_integer() => 1.0,
                false => (difference / size).sqrt().min(LARGEST_ERROR),
            }
        });
        let errors: Vec<f64> = errors.collect();
        if errors.is_empty() { LARGEST_ERROR } else { errors.iter().sum::<f64>() / errors.len() as f64 }
    }

    fn rows(&self, whole: &Whole) -> Option<Array2<f32>> {
        match &whole.values {
            Values::Stored(tensor) => self.rows_of(tensor),
            Values::Joined(rows) => Some(rows.clone()),
        }
    }

    fn rows_of(&self, tensor: &Tensor) -> Option<Array2<f32>> {
        if self.tap.site == Site::Positions {
            return Some(tensor.position_planes(None)?.reversed_axes().mapv(|position| position as f32));
        }
        let width = self.width_of(tensor);
        Array2::from_shape_vec((tensor.len() / width, width), tensor.to_f32(0..tensor.len())).ok()
    }

    fn width_of(&self, tensor: &Tensor) -> usize {
        if matches!(self.tap.site, Site::Ids | Site::Argmax) {
            1
        } else {
            stated_width(tensor).or(self.width).unwrap_or(1)
        }
    }
}

fn stated_width(tensor: &Tensor) -> Option<usize> {
    tensor.shape().filter(|shape| shape.len() > 1)?.last().copied().filter(|&width| width > 0)
}

fn are_equal(shares: &[Share]) -> bool {
    shares[1..].iter().all(|share| is_same(&share.tensor, &shares[0].tensor))
}

fn is_same(a: &Tensor, b: &Tensor) -> bool {
    a.dtype == b.dtype && a.data[..] == b.data[..]
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number).filter(move |&divisor| number.is_multiple_of(divisor))
}
