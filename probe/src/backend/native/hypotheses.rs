//! The catalogue's faults as hypotheses, and the search's candidates as injections.

use std::rc::Rc;

use layerbisect_dump::{Site, Tap};
use layerbisect_explain::{self as explain, Candidate, Hypothesis, Offset, Parameter, RowCount, Traits, Wording};

use super::exact::Recognised;
use super::replay::Framing;
use crate::faults::{self, Edit, Fault, Injection, Setting, Values};
use crate::models::Model;

/// The fault as it acts in a replay. `None` if it can't on this prompt.
pub fn hypothesis(fault: &Fault, model: &Model, framing: &Framing) -> Option<Hypothesis> {
    let moves_positions = matches!(fault.edit, Edit::Positions(_));
    let has_pictures = !framing.prompt.crops.is_empty();
    let parameter = match fault.values {
        Values::None => Parameter::None,
        Values::Names(names) => Parameter::Choice(owned(names)),
        Values::Scale(scale) => Parameter::Scale(explain::Scale {
            healthy: (scale.healthy)(model),
            usual: scale.usual.to_vec(),
            range: scale.range,
        }),
        Values::Rows(_) | Values::Chunk => Parameter::Rows(RowCount {
            is_period: matches!(fault.values, Values::Chunk),
            // Positions that are counted anew in each chunk spoil a picture in the first one too.
            spares_earlier_rows: !(moves_positions && has_pictures),
        }),
        Values::Offset(_) => Parameter::Offset(offset_after_picture(framing)?),
    };
    let has_distinct_forms = match (fault.values, fault.edit) {
        (Values::Offset(_), _) | (Values::Scale(_), Edit::Norm(_)) => false,
        _ => has_pictures || !moves_positions,
    };
    let traits = Traits {
        is_users: false,
        is_rare: false,
        has_distinct_forms,
        spares_prompt: fault.spares_prompt(),
        reaches_later_steps: fault.shapes_pictures(),
        is_overflow: fault.is_overflow(),
        plainness: 0,
    };
    let mut wording = wording(fault, model);
    // A position fault that changes the `positions` tap is recognised there. One in a replay is always told its layers.
    if moves_positions {
        wording.what += ", inside its layers";
        wording.default_layers = None;
    }
    Some(Hypothesis { key: fault.id.into(), parameter, forms: owned(fault.forms), unrestricted: None, traits, wording })
}

fn offset_after_picture(framing: &Framing) -> Option<Offset> {
    let (from_row, last) = (framing.prompt.crops.first()?.rows().end, framing.prompt.ids.len() - 1);
    // What counting the picture's rows instead of its side would give.
    let likely = framing.positions.as_ref().map(|positions| last as i64 - positions[last][0]);
    Some(Offset { from_row, largest: last as i64, likely })
}

fn wording(fault: &Fault, model: &Model) -> Wording {
    // Injecting a fault in the ids makes a mistake of the same kind, but not the port's own.
    let is_reproduced = !matches!(fault.edit, Edit::Ids(_) | Edit::Layout(_)) && !fault.is_overflow();
    Wording {
        id: fault.id.into(),
        what: fault.wrong.replace('`', ""),
        fix: fault.fix.into(),
        program: is_reproduced.then(|| "probe".into()),
        default_layers: Some(fault.layers_in(model).into_iter().chain(fault.final_norm(model)).collect()),
        final_norm: fault.final_norm(model),
        site: None,
        source: None,
    }
}

pub fn injection(candidate: &Candidate) -> Injection {
    let fault = faults::named(&candidate.hypothesis.key).expect("a hypothesis from the catalogue");
    let explain::Setting { number, choice, form } = candidate.setting;
    let name = if let Values::Names(names) = fault.values { names[choice] } else { "" };
    let form = fault.forms.get(form).copied().unwrap_or_default();
    Injection { fault, setting: Setting { number, name, form }, layers: candidate.layers.clone() }
}

/// The cause, and the tap that shows it.
pub fn exact_cause(found: &Recognised, model: &Model) -> (Tap, explain::Worded) {
    let Injection { fault, setting, .. } = found.injection;
    // Nothing is left to fit, so the value only needs to be a whole number.
    let whole_number = Parameter::Rows(RowCount { is_period: false, spares_earlier_rows: false });
    let hypothesis = Hypothesis {
        key: fault.id.into(),
        parameter: if matches!(fault.values, Values::None) { Parameter::None } else { whole_number },
        forms: owned(fault.forms),
        unrestricted: None,
        traits: Traits::default(),
        wording: wording(fault, model),
    };
    let form = fault.forms.iter().position(|&form| form == setting.form).unwrap_or(0);
    let setting = explain::Setting { number: setting.number, choice: 0, form };
    let candidate = Candidate::new(Rc::new(hypothesis), setting, None);
    let site = if matches!(fault.edit, Edit::Positions(_)) { Site::Positions } else { Site::Ids };
    (site.into(), explain::exact_cause(&candidate, &found.evidence))
}

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}
