//! The gate: whether enough rows choose the reference's next token, and whether those that did still do.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use layerbisect_dump::{Floor, Site};

use super::baseline::{ALONE, Baseline, Record, fingerprint};
use super::{Case, CaseResult, CiOptions, exit_code};
use crate::report::{Changes, Gate};
use crate::words::{count, share, some_of};
use crate::{Agreement, Choice, Pair, Report, Side, Status};

/// Another engine's worst flip may give up this many times the logit that the floor run's worst did.
const FLOOR_HEADROOM: f64 = 2.0;

/// Rules on each case, and keeps the baseline.
pub(super) struct Gatekeeper<'a> {
    options: &'a CiOptions,
    baseline: Baseline,
}

impl<'a> Gatekeeper<'a> {
    pub fn new(options: &'a CiOptions) -> Result<Self> {
        let Some(path) = &options.baseline else { return Ok(Self { options, baseline: Baseline::default() }) };
        // Read before an update too, so that a file of another kind is never replaced.
        match Baseline::read(path)? {
            None if !options.update_baseline => {
                bail!("--baseline {}: there is no baseline yet; record one with --update-baseline", path.display())
            }
            baseline => Ok(Self { options, baseline: baseline.unwrap_or_default() }),
        }
    }

    /// The baseline's name for one dump, which may be a case picked out of a suite.
    pub fn name_alone(&self, reference: &Path) -> Result<String> {
        let folder = reference.file_name().unwrap_or_default().to_string_lossy();
        let names: Vec<String> = self.baseline.cases.keys().cloned().collect();
        if names.iter().any(|name| *name == folder) {
            return Ok(folder.into_owned());
        }
        ensure!(
            names.iter().all(|name| name == ALONE),
            "{}: was made for a suite ({}), and {} is none of its cases",
            self.flag(),
            some_of(&names),
            reference.display()
        );
        Ok(ALONE.to_owned())
    }

    /// Starts a suite, and gives the cases that the baseline expects of it.
    pub fn begin_suite(&mut self) -> Result<Vec<String>> {
        ensure!(!self.baseline.cases.contains_key(ALONE), "{}: was made for one dump, not a suite", self.flag());
        if self.options.update_baseline {
            self.baseline.cases.clear();
        }
        Ok(self.baseline.cases.keys().cloned().collect())
    }

    /// None if no gate was asked for. Fails if the reference or the baseline can't serve for this case.
    pub fn check(&mut self, name: &str, pair: &Pair, report: &Report) -> Result<Option<Gate>> {
        let CiOptions { min_agreement, baseline, update_baseline, .. } = self.options;
        if min_agreement.is_none() && baseline.is_none() {
            return Ok(None);
        }
        let today = record(pair, report)?;
        let mut gate = Gate { min_agreement: *min_agreement, failures: unfit(report, today.rows), ..Gate::default() };
        let argmax = report.argmax.as_ref().filter(|argmax| argmax.rows == today.rows);
        gate.failures.extend(argmax.zip(*min_agreement).and_then(|(argmax, least)| too_few(argmax, least)));
        if baseline.is_some() && min_agreement.is_none_or(|least| least == 0.0) {
            gate.failures.extend(argmax.and_then(|argmax| unrelated(report, argmax)));
        }
        if *update_baseline {
            self.baseline.cases.insert(name.to_owned(), today);
        } else if baseline.is_some() {
            let recorded = self.recorded(name, &today, pair)?;
            gate.baseline = argmax.map(|argmax| changes(pair, report, argmax, recorded));
            let lost = gate.baseline.as_ref().map(|changes| changes.lost.len()).filter(|&lost| lost > 0);
            gate.failures.extend(lost.map(|lost| format!("{} lost since the baseline", count(lost, "row"))));
        }
        gate.passed = gate.failures.is_empty();
        Ok(Some(gate))
    }

    /// A run that fails must not become the standard for the next one.
    pub fn save_if_passed(&self, cases: &mut [Case]) -> Result<()> {
        let Some(path) = self.options.baseline.as_ref().filter(|_| self.options.update_baseline) else { return Ok(()) };
        if exit_code(cases) != 0 {
            _ = writeln!(std::io::stderr(), "note: the baseline was not updated, since this run fails");
            return Ok(());
        }
        self.baseline.write(path)?;
        for case in cases {
            if let CaseResult::Compared(report) = &mut case.result {
                report.gate.iter_mut().for_each(|gate| gate.recorded = true);
            }
        }
        Ok(())
    }

    fn recorded(&self, name: &str, today: &Record, pair: &Pair) -> Result<&Record> {
        let (flag, reference) = (self.flag(), pair.dump(Side::Reference).path().display());
        let recorded = self.baseline.cases.get(name);
        let recorded =
            recorded.with_context(|| format!("{flag}: has no case {name}; add it with --update-baseline"))?;
        let other = match recorded {
            _ if recorded.prompt != today.prompt => "prompt",
            _ if (&recorded.reference, recorded.rows) != (&today.reference, today.rows) => "model or picture",
            _ => return Ok(recorded),
        };
        bail!("{flag}: was made for another {other} than {reference}; if that is meant, use --update-baseline")
    }

    fn flag(&self) -> String {
        format!("--baseline {}", self.options.baseline.as_deref().unwrap_or(Path::new("")).display())
    }
}

fn record(pair: &Pair, report: &Report) -> Result<Record> {
    let expected = pair.ids(Side::Reference, Site::Argmax).filter(|argmax| argmax.present.start == 0);
    let expected = expected.with_context(|| {
        let reference = pair.dump(Side::Reference).path().display();
        format!(
            "{reference}: the gate needs the reference's argmax at every row; dump it with --taps ids,positions,argmax"
        )
    })?;
    let choices = report.argmax.iter().flat_map(|argmax| &argmax.choices);
    Ok(Record {
        prompt: fingerprint(&report.ids),
        reference: fingerprint(&expected.values),
        rows: expected.values.len(),
        disagree: choices.filter(|choice| !choice.agrees()).map(|choice| choice.row).collect(),
    })
}

/// What fails a port however many of its rows agree.
fn unfit(report: &Report, rows: usize) -> Vec<String> {
    if report.tap_report(Site::Argmax).is_some_and(|argmax| argmax.status == Status::Mistapped) {
        let mistake = report.capture.as_deref().unwrap_or_default().trim_end_matches('.');
        return vec![format!("the port's dump was taken wrongly. {mistake}")];
    }
    // `decode.ids` are the port's choices, not its input.
    let exact = [Site::Ids.into(), Site::Positions.into(), Site::Positions.tap(true)];
    let wrong = exact.into_iter().filter_map(|tap| report.tap_report(tap)).filter(|tap| tap.status > Status::Noise);
    let mut failures: Vec<String> = wrong.map(|tap| format!("the port's {} are wrong", tap.tap)).collect();
    let non_finite = report.taps.iter().find(|tap| tap.first_non_finite().is_some());
    failures.extend(non_finite.map(|tap| format!("the port has NaN or Inf in {}", tap.tap)));
    match &report.argmax {
        None if failures.is_empty() => failures.push("the port's dump has no argmax to compare".to_owned()),
        Some(argmax) if argmax.rows < rows => {
            failures.push(format!("the port's argmax covers only {} of {rows} rows", argmax.rows));
        }
        _ => {}
    }
    failures
}

/// A baseline guards only the rows that agree in it, so one that was recorded from garbage would pass any port.
fn unrelated(report: &Report, argmax: &Agreement) -> Option<String> {
    let is_beyond_rounding = report.tap_report(Site::Argmax).is_some_and(|tap| tap.status > Status::Noise);
    let is_wrong = |choice: &&Choice| !choice.agrees() && (is_beyond_rounding || report.subject.is_far(choice));
    (2 * argmax.choices.iter().filter(is_wrong).count() > argmax.rows).then(|| {
        let agree = share(argmax.agreement);
        format!(
            "{agree} of the rows agree, too few for a baseline to guard; if that is meant, state it in --min-agreement"
        )
    })
}

fn too_few(argmax: &Agreement, least: f64) -> Option<String> {
    let agreeing = argmax.choices.iter().filter(|choice| choice.agrees()).count();
    (argmax.agreement < least).then(|| {
        format!("{agreeing} of {} rows agree ({}), below --min-agreement {least}", argmax.rows, share(argmax.agreement))
    })
}

/// One lost row fails the gate, so the limit has to clear the worst flip that rounding gives, not the usual one.
fn near_tie(pair: &Pair, report: &Report, argmax: &Agreement) -> f64 {
    let manifest = pair.dump(Side::Reference).manifest();
    match manifest.and_then(|manifest| manifest.floor(report.precision, Site::Argmax.into())) {
        Some(Floor::Argmax(floor)) => argmax.near_tie.max(FLOOR_HEADROOM * floor.max_regret),
        _ => argmax.near_tie,
    }
}

fn changes(pair: &Pair, report: &Report, argmax: &Agreement, recorded: &Record) -> Changes {
    let near_tie = near_tie(pair, report, argmax);
    // At 4 bits the limit is past all the reference's best tokens, and alone would let any garbage pass.
    let is_near_tie =
        |flip: &Choice| flip.regret.is_some_and(|regret| regret <= near_tie) && !report.subject.is_far(flip);
    let mut changes = Changes { lost: Vec::new(), near_ties: Vec::new(), gained: Vec::new(), near_tie };
    for choice in &argmax.choices {
        match (!recorded.disagree.contains(&choice.row), choice.agrees()) {
            (true, false) if is_near_tie(choice) => changes.near_ties.push(choice.row),
            (true, false) => changes.lost.push(*choice),
            (false, true) => changes.gained.push(choice.row),
            _ => {}
        }
    }
    changes
}
