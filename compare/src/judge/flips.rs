//! Which rows of a mixture of experts rounding has sent to other experts, and what that does to the rows after them.
//!
//! Where the port dumped its routes, they say so. Elsewhere a wrong row counts as flipped if the reference's margins
//! give it a chance to be, and if no more rows have flipped than chance allows.

use std::collections::BTreeMap;

use layerbisect_dump::{Part, Site, Spread, Tap};

use crate::floors::Floors;
use crate::measure::{Measured, Routes};
use crate::spread;

/// The chance of a flip falls by e with each step of this size in the margin, counted in the router's noise. Near a tie
/// that is a normal distribution with half as much noise again as the floor's, and its tail is heavier.
const MARGIN_SCALE: f64 = 0.9;

/// A flip with less chance than this is ruled out.
pub(super) const UNLIKELY: f64 = 1e-4;

/// How many standard deviations more flips than expected a port may have.
const COUNT_DEVIATIONS: f64 = 4.0;

/// The share of a flipped row's error that attention hands on to a row that attends to it alone.
const HANDED_ON: f64 = 0.5;

/// The relative error of a flipped row that no dump shows: that of changing one expert of two.
const UNSEEN_FLIP: f64 = 0.3;

/// So many rows may all be near-ties, as a few decode steps can be.
pub(super) const FEW_ROWS: usize = 8;

/// The flips that reach one tap.
pub(super) struct Flips {
    /// For each of the tap's rows.
    pub is_flipped: Vec<bool>,
    /// For each of them, the chance that it has taken other experts by now.
    pub chances: Vec<f64>,
    /// The error that the other rows get by attending to the flipped ones.
    pub carried: Spread,
}

impl Flips {
    /// `errors` are the tap's relative errors, with NaN for a row that shows none. None before the first router.
    pub fn at(floors: Floors, measured: &Measured, tap: Tap, errors: &[f32]) -> Option<Self> {
        let is_before = |routes: &&Routes| Site::Layer(routes.layer, Part::Experts) < tap.site;
        let routers: Vec<Router> =
            measured.routes.iter().filter(is_before).map(|routes| Router::new(floors, routes)).collect();
        if routers.is_empty() {
            return None;
        }
        let first = if tap.decode { floors.pair.reference.rows } else { 0 };
        let mut all_errors = errors_through(floors, measured, tap.site);
        all_errors.resize(first, f32::NAN);
        all_errors.extend(errors);
        let before = tap.site.layer().and_then(|layer| layer.checked_sub(1)).map(|layer| Site::Layer(layer, Part::Out));
        let errors_before = before.map(|site| errors_through(floors, measured, site)).unwrap_or_default();

        let floor = floors.float_tap(tap);
        let (mut rows, mut squares) = (Vec::new(), 0.0);
        for (index, &error) in all_errors.iter().enumerate() {
            let carried = HANDED_ON * (squares / (index + 1) as f64).sqrt();
            let mut row = Row::new(&routers, tap, index, carried);
            let floor = floor.of(floors.pair.layout().kind(tap.site.into(), index));
            row.excess = f64::from(error) / telling_error(floor).hypot(carried);
            let brought = errors_before.get(index).copied().filter(|error| error.is_finite()).unwrap_or(error);
            row.disturbance = match row.is_candidate() {
                _ if !brought.is_finite() => UNSEEN_FLIP * row.chance_before.sqrt(),
                true if row.chance_before > UNLIKELY => brought.min(error).into(),
                _ => 0.0,
            };
            squares += row.disturbance.powi(2);
            rows.push(row);
        }
        let is_flipped = within_chance(floors, &rows);
        let disturbances =
            rows.iter().zip(&is_flipped).map(|(row, &is_flipped)| match row.is_candidate() && !is_flipped {
                true => 0.0,
                false => row.disturbance,
            });
        Some(Self {
            carried: carried(disturbances, first),
            is_flipped: is_flipped[first..].to_vec(),
            chances: rows[first..].iter().map(|row| row.chance).collect(),
        })
    }
}

/// The chance that noise of this relative size flips a route with this relative margin.
pub(super) fn chance(margin: f64, noise: f64) -> f64 {
    1.0 / (1.0 + (margin / (MARGIN_SCALE * noise)).exp())
}

/// How many of some rows, each with its chance, may flip in a healthy port.
pub(super) fn most_flips(floors: Floors, chances: impl Iterator<Item = (usize, f64)>) -> usize {
    let ids = floors.pair.reference.ids(Site::Ids.into()).map(|ids| ids.values).unwrap_or_default();
    // Rows of one token are alike, and so tend to flip together.
    let mut deviations: BTreeMap<Result<i64, usize>, f64> = BTreeMap::new();
    let mut expected = 0.0;
    for (row, chance) in chances {
        expected += chance;
        *deviations.entry(ids.get(row).copied().ok_or(row)).or_default() += (chance * (1.0 - chance)).sqrt();
    }
    let deviation = deviations.values().map(|deviation| deviation * deviation).sum::<f64>().sqrt();
    (expected + COUNT_DEVIATIONS * deviation) as usize + 1
}

/// A site's errors through the prompt and on into the decode steps, with NaN where it was not compared.
pub(super) fn errors_through(floors: Floors, measured: &Measured, site: Site) -> Vec<f32> {
    let of = |decode| measured.floats.get(&site.tap(decode)).map(|errors| &errors.relative[..]).unwrap_or_default();
    let mut errors = of(false).to_vec();
    errors.resize(floors.pair.reference.rows, f32::NAN);
    errors.extend(of(true));
    errors
}

/// The error above which a row needs an explanation.
pub(super) fn telling_error(floor: Spread) -> f64 {
    floor.p90.max(2.0 * floor.median)
}

struct Router<'a> {
    routes: &'a Routes,
    /// The relative error that rounding gives its logits.
    noise: f64,
}

impl<'a> Router<'a> {
    fn new(floors: Floors, routes: &'a Routes) -> Self {
        let floor = floors.float_tap(Site::Layer(routes.layer, Part::Router).into());
        Self { routes, noise: floor.text.p90.max(floor.image.p90) }
    }
}

#[derive(Default)]
struct Row {
    /// Whether the port's own routes show a flip.
    is_known: bool,
    /// Of a flip up to the tap, and of one in an earlier layer, which attention can hand on.
    chance: f64,
    chance_before: f64,
    /// Its error as a multiple of what needs an explanation.
    excess: f64,
    /// The error that it brings into the tap's layer if it has flipped.
    disturbance: f64,
}

impl Row {
    fn new(routers: &[Router], tap: Tap, index: usize, carried: f64) -> Self {
        let mut row = Self::default();
        for (place, Router { routes, noise }) in routers.iter().enumerate() {
            let noise = if place == 0 { *noise } else { noise.hypot(carried) };
            let chance = routes.differs(index).map_or(chance(routes.margin(index), noise), f64::from);
            row.is_known |= routes.differs(index) == Some(true);
            // `max` takes a margin that is not known for one that is wide.
            row.chance += (1.0 - row.chance) * chance.max(0.0);
            if tap.site.layer() != Some(routes.layer) {
                row.chance_before = row.chance;
            }
        }
        row
    }

    fn is_candidate(&self) -> bool {
        self.is_known || self.chance > UNLIKELY && self.excess > 1.0 && self.excess.is_finite()
    }
}

/// The rows that are known to have flipped, and as many of the other candidates as chance allows, worst first.
fn within_chance(floors: Floors, rows: &[Row]) -> Vec<bool> {
    let unknown = || (0..rows.len()).filter(|&index| !rows[index].is_known);
    let mut candidates: Vec<usize> = unknown().filter(|&index| rows[index].is_candidate()).collect();
    candidates.sort_by(|&a, &b| rows[b].excess.total_cmp(&rows[a].excess));
    candidates.truncate(most_flips(floors, unknown().map(|index| (index, rows[index].chance))));
    let mut is_flipped: Vec<bool> = rows.iter().map(|row| row.is_known).collect();
    candidates.into_iter().for_each(|index| is_flipped[index] = true);
    is_flipped
}

/// A row attends to the rows up to its own: the typical one evenly, and the worst to the most disturbed row alone.
fn carried(disturbances: impl Iterator<Item = f64>, first: usize) -> Spread {
    let (mut squares, mut largest, mut evenly) = (0.0, 0.0_f64, Vec::new());
    for (index, disturbance) in disturbances.enumerate() {
        squares += disturbance * disturbance;
        largest = largest.max(disturbance);
        evenly.extend(Some((HANDED_ON * (squares / (index + 1) as f64).sqrt()) as f32).filter(|_| index >= first));
    }
    let typical = spread(evenly);
    Spread { max: typical.max.max(HANDED_ON * largest / 2.0), ..typical }
}
