//! Which rows of a mixture of experts rounding has sent to other experts, and what that does to the rows after them.
//!
//! Where the port dumped its routes, they say so. Elsewhere a wrong row counts as flipped if the reference's margins
//! give it a chance to be, and if no more rows have flipped than chance allows. Rows are counted through the prompt and
//! on into the decode steps.

use std::collections::{BTreeMap, BTreeSet};

use layerbisect_dump::{Part, Site, Spread};

use crate::floors::Floors;
use crate::measure::{Measured, Routes};
use crate::near_ties::{flip_chance, most_flips};

/// A flip with less chance than this is ruled out.
pub(super) const UNLIKELY: f64 = 1e-4;

/// Attention hands a row at most this share of the root mean square of the flips before it, and that share of the largest.
const HANDED_ON: (f64, f64) = (0.4, 0.1);

/// The relative error of a flipped row that no dump shows: that of changing one expert of two.
const UNSEEN_FLIP: f64 = 0.3;

/// So many rows may all be near-ties, as a few decode steps can be.
pub(super) const FEW_ROWS: usize = 8;

/// What flips have done to one row by some site.
#[derive(Clone, Copy, Default)]
pub(super) struct Row {
    /// Relative. NaN if the port doesn't show it.
    error: f64,
    pub is_flipped: bool,
    /// Whether it counts as flipped only because it may attend to a row that has.
    follows: bool,
    /// That it has taken other experts.
    pub chance: f64,
    /// The most error that it gets by attending to flipped rows.
    pub carried: f64,
}

/// The rows at each site that was compared. Each follows from those of the last layer before it.
pub(super) struct Flips<'a> {
    floors: Floors<'a>,
    /// With the relative error that rounding gives each one's logits.
    routers: Vec<(&'a Routes, f64)>,
    ids: Vec<i64>,
    by_site: BTreeMap<Site, Vec<Row>>,
}

impl<'a> Flips<'a> {
    pub fn new(floors: Floors<'a>, measured: &'a Measured) -> Self {
        let with_noise = |routes: &'a Routes| {
            let floor = floors.float_tap(Site::Layer(routes.layer, Part::Router).into());
            (routes, floor.text.p90.max(floor.image.p90))
        };
        let ids = floors.pair.reference.ids(Site::Ids.into()).map(|ids| ids.values).unwrap_or_default();
        let routers = measured.routes.iter().map(with_noise).collect();
        let mut flips = Self { floors, routers, ids, by_site: BTreeMap::new() };
        let sites: BTreeSet<Site> = measured.floats.keys().map(|tap| tap.site).collect();
        for site in sites {
            let rows = flips.given(site, &errors_through(floors, measured, site));
            flips.by_site.extend(rows.map(|rows| (site, rows)));
        }
        flips
    }

    /// The rows at a float tap. None before the first router.
    pub fn at(&self, site: Site) -> Option<&[Row]> {
        self.by_site.get(&site).map(Vec::as_slice)
    }

    /// The rows at any site that has these relative `errors`, with NaN for a row that shows none.
    pub fn given(&self, site: Site, errors: &[f32]) -> Option<Vec<Row>> {
        self.against(self.floors, site, errors)
    }

    /// As [`given`](Self::given), for errors of the measure that `floors` are of.
    pub fn against(&self, floors: Floors, site: Site, errors: &[f32]) -> Option<Vec<Row>> {
        let routers_before =
            |site| self.routers.partition_point(|(routes, _)| Site::Layer(routes.layer, Part::Experts) < site);
        let end = Some(routers_before(site)).filter(|&end| end > 0)?;
        let last = self.by_site.range(..site).rfind(|(site, _)| !site.is_branch());
        let (since, earlier) = last.map_or((0, &[][..]), |(&site, rows)| (routers_before(site), rows));
        let floor = floors.float_tap(site.into());

        let (mut rows, mut candidates, mut chances, mut attending) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        let mut disturbances = Disturbances::default();
        for (index, &error) in errors.iter().enumerate() {
            let before = earlier.get(index).filter(|before| before.error.is_finite());
            let mut row =
                Row { error: error.into(), carried: disturbances.handed_on(), ..before.copied().unwrap_or_default() };
            row.chance = row.is_flipped.into();
            // A row's own error moves its router's logits, and so does about half of the most that it is handed.
            let upset = before.map_or(0.0, |before| before.error).hypot(row.carried / 2.0);
            let mut chance_before = 0.0;
            for &(routes, noise) in &self.routers[before.map_or(0, |_| since)..end] {
                row.is_flipped |= routes.differs(index) == Some(true);
                let chance = routes.differs(index).map_or_else(|| chance(routes, index, noise.max(upset)), f64::from);
                // `max` takes a margin that is not known for a wide one.
                row.chance += (1.0 - row.chance) * chance.max(0.0);
                chance_before = if site.layer() == Some(routes.layer) { chance_before } else { row.chance };
            }
            let level = telling_error(floor.of(self.floors.pair.layout().kind(site.into(), index))).hypot(row.carried);
            let is_candidate = !row.is_flipped && row.chance > UNLIKELY && row.error > level && row.error.is_finite();
            candidates.extend(is_candidate.then_some((index, row.error / level)));
            chances.extend((!row.is_flipped).then_some((index, row.chance)));
            let may_attend = !row.is_flipped && level < row.error && row.error <= disturbances.largest;
            attending.extend(may_attend.then_some(index));
            // Only a flip in an earlier layer can be handed on.
            disturbances.add(match before.filter(|before| before.is_flipped) {
                Some(before) => before.error,
                None if !row.error.is_finite() => UNSEEN_FLIP * chance_before.sqrt(),
                None if (row.is_flipped || is_candidate) && chance_before > UNLIKELY => row.error,
                None => 0.0,
            });
            rows.push(row);
        }
        candidates.sort_by(|a, b| b.1.total_cmp(&a.1));
        for (index, _) in candidates.into_iter().take(self.most(chances.into_iter())) {
            rows[index].is_flipped = true;
        }
        // A row that attends mostly to one flipped row fares like it. Few do, so one is allowed for each flip.
        attending.retain(|&index| !rows[index].is_flipped);
        attending.sort_by(|&a, &b| rows[b].error.total_cmp(&rows[a].error));
        let [flipped, following] =
            [|row: &&Row| row.is_flipped, |row: &&Row| row.follows].map(|is| earlier.iter().filter(is).count());
        for index in attending.into_iter().take(flipped.saturating_sub(2 * following)) {
            (rows[index].is_flipped, rows[index].follows) = (true, true);
        }
        Some(rows)
    }

    /// How many of some rows, each with its chance, may flip in a healthy port.
    pub fn most(&self, chances: impl Iterator<Item = (usize, f64)>) -> usize {
        // Rows of one token are alike, and so tend to flip together.
        let mut deviations: BTreeMap<Result<i64, usize>, f64> = BTreeMap::new();
        let mut expected = 0.0;
        for (row, chance) in chances {
            expected += chance;
            *deviations.entry(self.ids.get(row).copied().ok_or(row)).or_default() += (chance * (1.0 - chance)).sqrt();
        }
        let deviation = deviations.values().map(|deviation| deviation * deviation).sum::<f64>().sqrt();
        most_flips(expected, deviation)
    }
}

/// The chance that noise of this relative size flips a row's route. With many experts, several pairs are within its reach.
pub(super) fn chance(routes: &Routes, row: usize, noise: f64) -> f64 {
    1.0 - routes.margins(row).map(|margin| 1.0 - flip_chance(margin / noise)).product::<f64>()
}

/// A site's errors through the prompt and on into the decode steps, with NaN where it was not compared.
pub(super) fn errors_through(floors: Floors, measured: &Measured, site: Site) -> Vec<f32> {
    let of = |decode| measured.errors(floors.measure, site.tap(decode)).map_or(&[][..], |errors| &errors.relative);
    let mut errors = of(false).to_vec();
    errors.resize(floors.pair.reference.rows, f32::NAN);
    errors.extend(of(true));
    errors
}

/// The error above which a row needs an explanation.
pub(super) fn telling_error(floor: Spread) -> f64 {
    floor.p90.max(2.0 * floor.median)
}

/// The errors that flips have given the rows so far.
#[derive(Default)]
struct Disturbances {
    rows: usize,
    squares: f64,
    largest: f64,
}

impl Disturbances {
    fn add(&mut self, error: f64) {
        *self = Self { rows: self.rows + 1, squares: self.squares + error * error, largest: self.largest.max(error) };
    }

    fn handed_on(&self) -> f64 {
        HANDED_ON.0 * (self.squares / (self.rows + 1) as f64).sqrt() + HANDED_ON.1 * self.largest
    }
}
