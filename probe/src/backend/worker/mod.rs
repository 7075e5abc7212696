//! `--explain` on any model: transformers replays the steps in a child process, and derives the hypotheses.

mod hypotheses;
mod opening;
mod protocol;
mod second_look;

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Error, Result, anyhow, bail};
use layerbisect_compare::{Report, Side};
use layerbisect_dump::{Part, Tap};
use layerbisect_explain::{
    Backend, Candidates, Draw, ExactCauses, Gains, Hypothesis, Matrix, NearTie, Observed, Pattern, Port, Scoped, Step,
    StepInputs,
};
use ndarray::{Axis, concatenate};

use super::Job;
use crate::inputs::Position;
use crate::python::{PROGRAM, Process};
pub use protocol::Loading;
use protocol::{Answer, Offer, Request, StepOutline};
pub use second_look::second_look;

/// Adds the explanation to compare's report. If the worker fails, the report stays as it was.
pub fn explain(loading: &Loading, job: Job, report: &mut Report) -> Result<()> {
    explain_steps(loading, job, report, &|_| true)
}

/// Examines only the steps that end at a tap that `is_wanted`.
fn explain_steps(loading: &Loading, job: Job, report: &mut Report, is_wanted: &dyn Fn(Tap) -> bool) -> Result<()> {
    let port = Port::new(job.pair, Side::Ours, report)?;
    job.progress.begin("loading the model in transformers", 1);
    let worker = Worker::start(&port, loading, is_wanted)?;
    let mut explained = report.clone();
    let diagnosis = job.diagnose(&worker, &mut explained)?;
    if worker.error.borrow().is_none() {
        let mut exact = ExactCauses::default();
        exact.describe_the_rest(&port, report, &|ids| worker.text(ids));
        exact.reproduce_positions(&port, &|expected, found| worker.command_for_positions(expected, found));
        diagnosis.write_into(&mut explained, &port, &exact, job.repro)?;
    }
    if let Some(error) = worker.error.take() {
        return Err(error);
    }
    explained.notices.extend(worker.failure.get().map(|failure| format!("Some steps were not examined: {failure}.")));
    *report = explained;
    Ok(())
}

struct Worker<'a> {
    port: &'a Port<'a>,
    process: RefCell<Process>,
    steps: Vec<Step>,
    outlines: Vec<StepOutline>,
    users: Vec<Rc<Hypothesis>>,
    reproduces: Vec<OnceCell<bool>>,
    hypotheses: RefCell<HashMap<String, Rc<Hypothesis>>>,
    /// The first thing that went wrong with the healthy model.
    failure: OnceCell<String>,
    /// Why the worker has stopped. Every request fails from then on, which ends the search.
    error: RefCell<Option<Error>>,
}

impl<'a> Worker<'a> {
    fn start(port: &'a Port<'a>, loading: &Loading, is_wanted: &dyn Fn(Tap) -> bool) -> Result<Self> {
        let mut process = Process::start("--replay-worker", "this model is replayed by transformers")?;
        process.send(&opening::opening(port, loading, is_wanted))?;
        let Answer::Opened { steps: outlines, users } = answer(&mut process, port)? else {
            bail!("the worker gave no steps")
        };
        let step = |outline: &StepOutline| {
            let to = tap(&outline.to)?;
            Ok(Step {
                from: outline.from.as_deref().map(tap).transpose()?.map(|from| from.site),
                to,
                layers: outline.layers[0]..outline.layers[1],
                context: port.context(to.decode).len(),
                kind: outlines.iter().take_while(|other| other.kind != outline.kind).count(),
                cost: outline.cost,
            })
        };
        let mut worker = Self {
            port,
            process: RefCell::new(process),
            steps: outlines.iter().map(step).collect::<Result<_>>()?,
            reproduces: outlines.iter().map(|_| OnceCell::new()).collect(),
            hypotheses: RefCell::default(),
            failure: OnceCell::new(),
            error: RefCell::default(),
            users: Vec::new(),
            outlines,
        };
        worker.users = worker.scoped(users).into_iter().map(|scoped| scoped.hypothesis).collect();
        Ok(worker)
    }

    fn scoped(&self, offers: Vec<Offer>) -> Vec<Scoped> {
        let mut known = self.hypotheses.borrow_mut();
        let scoped = |Offer { key, layers, described }| {
            if let Some(edit) = described {
                known.insert(key.clone(), Rc::new(hypotheses::hypothesis(&key, edit, self.port.ids.len())));
            }
            Some(Scoped { hypothesis: known.get(&key)?.clone(), layers })
        };
        offers.into_iter().filter_map(scoped).collect()
    }

    /// Empty for ids that the tokenizer doesn't have.
    fn text(&self, ids: &[i64]) -> String {
        match self.ask(&Request::Text { ids: ids.into() }, Candidates::HEALTHY) {
            Some(Answer::Text(text)) => text,
            _ => String::new(),
        }
    }

    fn command_for_positions(&self, expected: &[Position], found: &[Position]) -> Option<Vec<String>> {
        let request = Request::Positions { expected: expected.into(), found: found.into() };
        let Answer::Fault(fault) = self.exchange(&request)? else { return None };
        Some(vec![PROGRAM.into(), "--fault".into(), fault?])
    }

    /// `None` if the request can't be met. With `mistakes` that is to be expected, and not worth a word.
    fn ask(&self, request: &Request, mistakes: &Candidates) -> Option<Answer> {
        let answer = self.exchange(request)?;
        let Answer::Failed(reason) = answer else { return Some(answer) };
        if mistakes.0.is_empty() {
            _ = self.failure.set(reason);
        }
        None
    }

    fn exchange(&self, request: &Request) -> Option<Answer> {
        let process = &mut *self.process.borrow_mut();
        self.unless_stopped(|| process.send(request).and_then(|()| answer(process, self.port)))
    }

    fn ask_for_matrix(&self, request: &Request, mistakes: &Candidates) -> Option<Matrix> {
        let Answer::Matrix(shape) = self.ask(request, mistakes)? else { return None };
        self.unless_stopped(|| self.process.borrow().read_matrix(shape))
    }

    fn unless_stopped<T>(&self, work: impl FnOnce() -> Result<T>) -> Option<T> {
        let mut error = self.error.borrow_mut();
        if error.is_some() { None } else { work().map_err(|first| *error = Some(first)).ok() }
    }
}

/// Hands the worker the taps that it asks for, until it answers.
fn answer(process: &mut Process, port: &Port) -> Result<Answer> {
    loop {
        match process.receive()? {
            Answer::Fetch { is_ours, tap: name } => {
                let side = if is_ours { Side::Ours } else { Side::Reference };
                let rows =
                    port.pair.floats(side, tap(&name)?).context("the worker asked for a tap that is not there")?;
                process.write_matrix(&rows.values)?;
                process.send(&Request::Fetched { shape: rows.values.dim().into() })?;
            }
            Answer::Error(reason) => bail!("{reason}"),
            answer => return Ok(answer),
        }
    }
}

fn tap(name: &str) -> Result<Tap> {
    name.parse().map_err(|reason| anyhow!("the worker said {reason}"))
}

fn texts(mistakes: &Candidates) -> Vec<String> {
    mistakes.0.iter().map(ToString::to_string).collect()
}

fn drawn(Draw { precision, index }: Draw) -> protocol::Draw {
    protocol::Draw { precision, index }
}

impl Backend for Worker<'_> {
    fn steps(&self) -> &[Step] {
        &self.steps
    }

    fn reproduces_reference(&self, step: usize) -> bool {
        let check =
            || matches!(self.ask(&Request::Check { step }, Candidates::HEALTHY), Some(Answer::Reproduces(true)));
        *self.reproduces[step].get_or_init(check)
    }

    fn observed(&self, step: usize) -> Option<Observed> {
        self.port.observed(self.steps[step].to)
    }

    fn hypotheses(&self, step: usize) -> Vec<Scoped> {
        match self.ask(&Request::Hypotheses { step }, Candidates::HEALTHY) {
            Some(Answer::Hypotheses(offers)) => self.scoped(offers),
            _ => Vec::new(),
        }
    }

    fn derives_hypotheses(&self) -> bool {
        true
    }

    fn users_hypotheses(&self) -> Vec<Rc<Hypothesis>> {
        self.users.clone()
    }

    fn hypothesis_noun(&self) -> &'static str {
        "edit of the model"
    }

    fn in_prompt_only(&self, hypothesis: &Hypothesis) -> Option<Hypothesis> {
        hypotheses::in_prompt_only(hypothesis)
    }

    fn replay(&self, step: usize, mistakes: &Candidates, noise: Option<Draw>) -> Option<Matrix> {
        // The check also settles how the worker replays the step.
        self.reproduces_reference(step).then_some(())?;
        self.ask_for_matrix(&Request::Replay { step, mistakes: texts(mistakes), draw: noise.map(drawn) }, mistakes)
    }

    fn replay_first_rows(
        &self,
        step: usize,
        mistakes: &Candidates,
        noise: Option<Draw>,
        rows: usize,
    ) -> Option<Matrix> {
        // It is no failure if the model can't be cut short.
        let request = Request::FirstRows { step, mistakes: texts(mistakes), draw: noise.map(drawn), rows };
        let Answer::Matrix(shape) = self.exchange(&request)? else { return None };
        self.unless_stopped(|| self.process.borrow().read_matrix(shape)).filter(|matrix| matrix.nrows() == rows)
    }

    fn near_ties(&self, step: usize, mistakes: &Candidates, noise: Draw) -> Option<Vec<NearTie>> {
        self.outlines[step].chooses.then_some(())?;
        let request = Request::NearTies { step, mistakes: texts(mistakes), draw: drawn(noise), reach: NearTie::REACH };
        let rows = self.ask_for_matrix(&request, mistakes)?;
        Some(rows.outer_iter().map(|row| NearTie { margin: row[0], flip_error: row[1] }).collect())
    }

    fn round_weights(&self, is_wanted: bool) -> Option<String> {
        let Answer::Quantiser(name) = self.exchange(&Request::RoundWeights { is_wanted })? else { return None };
        name
    }

    fn fit_gains(&self, step: usize, mistakes: &Candidates, pattern: Pattern, rows: &[usize]) -> Option<Gains> {
        let pattern = match pattern {
            Pattern::ChannelGains => "channel_gains",
            Pattern::RowGains => "row_gains",
            Pattern::KeyGains => "key_gains",
            Pattern::ChannelOffsets => "channel_offsets",
            Pattern::BlockGains => "block_gains",
            Pattern::Directions => "directions",
            Pattern::Origin => "origin",
        };
        let request = Request::Gains { step, mistakes: texts(mistakes), pattern, rows: rows.into() };
        let Answer::Gains { site, shape, alternatives, values, matrix } = self.exchange(&request)? else { return None };
        Some(Gains {
            site,
            shape,
            alternatives,
            values,
            replay: self.unless_stopped(|| self.process.borrow().read_matrix(matrix))?,
        })
    }

    fn fit_values(&self, step: usize, mistakes: &Candidates, key: &str, rows: &[usize]) -> Option<Hypothesis> {
        let request = Request::Fit { step, mistakes: texts(mistakes), key: key.into(), rows: rows.into() };
        let Answer::Fitted(edit) = self.exchange(&request)? else { return None };
        Some(hypotheses::hypothesis(key, edit, self.port.ids.len()))
    }

    fn module_of(&self, step: usize, block: Part) -> Option<String> {
        self.outlines[step].blocks.get(&block.to_string()).cloned()
    }

    fn inputs(&self, step: usize) -> StepInputs {
        let (port, Step { from, to, layers, .. }) = (self.port, &self.steps[step]);
        let phases = if to.decode { &[false, true][..] } else { &[false] };
        let rows: Vec<_> = phases.iter().filter_map(|&decode| port.floats((*from)?.tap(decode))).collect();
        let input = concatenate(Axis(0), &Vec::from_iter(rows.iter().map(|rows| rows.values.view()))).ok();
        let of_either_side =
            |decode| port.pair.positions(Side::Ours, decode).or_else(|| port.pair.positions(Side::Reference, decode));
        let planes: Vec<_> =
            phases.iter().filter(|_| !layers.is_empty()).filter_map(|&decode| of_either_side(decode)).collect();
        let positions = concatenate(Axis(1), &Vec::from_iter(planes.iter().map(|planes| planes.values.view()))).ok();
        StepInputs { input: input.map(|input| input.into_dyn()), positions, deepstack: None }
    }
}
