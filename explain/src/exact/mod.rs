//! Ids and positions have no noise, so their mistakes need no replay: the difference itself says what happened.

mod ids;
mod positions;

use layerbisect_compare::{Cause, CauseDetails, CauseValue, Report, Side};
use layerbisect_dump::{Site, Stage, Tap};

use crate::port::Port;
use crate::worded::Worded;

type Position = [i64; 3];

/// What is known of the ids and positions.
#[derive(Default)]
pub struct ExactCauses {
    pub causes: Vec<(Tap, Worded)>,
    /// Mistakes that would each give the port's ids, where none could be singled out.
    pub rivals: Vec<String>,
}

/// A difference in words.
struct Description {
    id: &'static str,
    value: Option<usize>,
    /// Completes "The port ...".
    what: String,
    fix: &'static str,
}

impl ExactCauses {
    /// Describes wrong ids or positions that no cause covers yet. `text` is the tokenizer's text of some ids.
    pub fn describe_the_rest(&mut self, port: &Port, report: &Report, text: &dyn Fn(&[i64]) -> String) {
        let has_cause = |site: Site| self.causes.iter().any(|(tap, _)| tap.site == site);
        // A picture that is turned or cut otherwise has other positions too, and those are no further mistake.
        let has_right_inputs = report.stage != Some(Stage::Inputs);
        if port.ids != port.reference_ids {
            if !has_cause(Site::Ids) && self.rivals.len() < 2 {
                let evidence = "That is the whole difference between the two lists of ids.";
                let described = ids::describe(&port.reference_ids, &port.ids, text);
                self.causes.extend(described.into_iter().map(|one| (Site::Ids.into(), one.worded(evidence.into()))));
            }
        } else if port.has_own_positions && has_right_inputs && !has_cause(Site::Positions) {
            let (expected, found) = shared_planes(port);
            let rows = found.len();
            let wrong = (0..rows).filter(|&row| expected[row] != found[row]).count();
            let evidence = format!("That gives the port's positions in all {rows} rows, {wrong} of which are wrong.");
            let described = positions::describe(&expected, &found, port.ids.len(), &report.layout);
            self.causes.extend(described.map(|one| (Site::Positions.into(), one.worded(evidence))));
        }
    }

    /// Gives the rule of the wrong positions the `command` that turns the expected ones into the port's, if there is one.
    pub fn reproduce_positions(
        &mut self,
        port: &Port,
        command: &impl Fn(&[Position], &[Position]) -> Option<Vec<String>>,
    ) {
        let Some((_, rule)) = self.causes.iter_mut().find(|(tap, _)| tap.site == Site::Positions) else { return };
        let (expected, found) = shared_planes(port);
        rule.details.reproduce = command(&expected, &found);
        let says = |words: &Vec<String>| format!(" `{}` makes the same mistake.", words.join(" "));
        rule.cause.evidence.extend(rule.details.reproduce.iter().map(says));
    }
}

impl Description {
    fn worded(self, evidence: String) -> Worded {
        let cause = Cause {
            id: self.id.into(),
            value: self.value.map(|value| CauseValue::Integer(value as i64)),
            layers: Vec::new(),
            explained: 1.0,
            what: format!("The port {}.", self.what),
            evidence,
            fix: self.fix.into(),
        };
        Worded { cause, details: CauseDetails::default() }
    }
}

/// The reference's and the port's, in the rows that both have.
fn shared_planes(port: &Port) -> (Vec<Position>, Vec<Position>) {
    planes(port, Side::Reference).into_iter().zip(planes(port, Side::Ours)).unzip()
}

/// Each row's t, h and w, through the prompt and on into the decode steps.
fn planes(port: &Port, side: Side) -> Vec<Position> {
    let [prompt, decode] =
        [false, true].map(|decode| port.pair.positions(side, decode).filter(|rows| rows.present.start == 0));
    let columns =
        |planes: &ndarray::Array2<i64>| Vec::from_iter(planes.columns().into_iter().map(|at| [at[0], at[1], at[2]]));
    // A port that dumps positions only while decoding is taken to have the reference's before.
    let prompt = prompt.or_else(|| port.pair.positions(Side::Reference, false).filter(|rows| rows.present.start == 0));
    let Some(prompt) = prompt else { return Vec::new() };
    [columns(&prompt.values), decode.map(|decode| columns(&decode.values)).unwrap_or_default()].concat()
}
