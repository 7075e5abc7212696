//! The tokens that the decode steps were fed. Once they part from the reference's, no later step can be compared.

use layerbisect_dump::{Site, Spread};

use super::argmax::Allowance;
use crate::floors::Floors;
use crate::measure::{Measured, greedy};
use crate::words::token;
use crate::{Pattern, Status, TapReport};

/// `decode.ids`. Other tokens are wrong only if the port chose them against a clear margin.
pub(super) fn judge(floors: Floors, measured: &Measured, carried: Option<Spread>) -> Option<TapReport> {
    let (pair, tap) = (floors.pair, Site::Ids.tap(true));
    let steps = pair.reference.ids(tap)?.values.len().min(pair.ours.ids(tap)?.values.len());
    let Some(parting) = measured.parting else {
        return (measured.comparable_rows(tap) > 0).then(|| TapReport::new(tap, Status::Match, vec![0.0; steps]));
    };
    let report =
        TapReport::new(tap, Status::Noise, (0..=parting.step).map(|step| (step == parting.step).into()).collect());
    let allowed = Allowance::fit(floors, measured, carried).one_row(pair.reference.rows);
    let clear_regret = parting.regret.filter(|&regret| regret > allowed);
    let onset = Some((parting.step, Pattern::DecodeOnly));
    let has_steps = pair.ours.dump.taps().any(|other| other.decode && other != tap);
    Some(match (greedy(&pair.ours).and_then(|chosen| chosen.get(parting.step).copied()), clear_regret) {
        // Where the port dumped the choice itself, that tap is judged, after the layers that led to it.
        (Some(chosen), _) if chosen == parting.ours => report,
        (Some(chosen), _) if clear_regret.is_some() || has_steps && parting.step == 0 => {
            let [fed, chosen] = [parting.ours, chosen].map(|id| token(id, &pair.tokens()));
            let detail = format!(
                "The port feeds {fed} at step {}, but its own argmax chose {chosen}. No step from there on could be compared.",
                parting.step
            );
            report.found(Status::Unclear, detail)
        }
        (None, Some(regret)) => {
            let detail = format!(
                "The token fed at step {} gives up {regret:.3} of logit where rounding explains {allowed:.3}.",
                parting.step
            );
            TapReport { onset, ..report.found(Status::Diverged, detail) }
        }
        _ => report,
    })
}
