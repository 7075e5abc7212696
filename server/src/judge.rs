//! Sends requests, has the reference score the server's own tokens, and says whether the answers are right.

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{Options, Pair, Report, Verdict, compare};
use layerbisect_dump::{Dump, DumpWriter, Manifest, Precision, Site, Stage, TOP_K};

use crate::answer::{Answer, Row, Vocabulary};
use crate::client::Client;
use crate::noise::{Noise, level};
use crate::reference::{Prompt, Reference, Run};
use crate::request::{Request, Trial};

/// A port's errors look like a precision's up to this many times its floor. Judging allows more.
const LIKE_A_FLOOR: f64 = 1.5;

/// f16 has three bits more than bf16, and f32 rounds by far less than either.
const SHARE_OF_BF16: [(Precision, f64); 2] = [(Precision::F32, 0.003), (Precision::F16, 0.25)];

/// One answer beside the reference's.
#[derive(Clone)]
pub(crate) struct Sample {
    pub prompt: Prompt,
    pub answer: Answer,
    /// The two dumps.
    pub reference: PathBuf,
    pub ours: PathBuf,
    /// How many tokens the prompt has, by the reference.
    pub length: usize,
    /// For each row of the prompt and of the answer. NaN where the server gave none.
    pub errors: Vec<f32>,
    pub is_wrong: bool,
}

impl Sample {
    /// Of the row from which the first token was chosen. Only the prompt's prefill has a part in it.
    pub fn first_level(&self) -> Option<f32> {
        self.errors.get(self.length - 1).filter(|error| !error.is_nan()).map(|&error| level(error))
    }
}

pub(crate) struct Judge<'a> {
    pub client: &'a Client,
    pub reference: &'a dyn Reference,
    vocabulary: Vocabulary<'a>,
    folder: &'a Path,
    dumps: Cell<usize>,
    /// The rounding that is allowed, and its typical error.
    pub precision: Precision,
    floor: f32,
    pub noise: RefCell<Noise>,
}

impl<'a> Judge<'a> {
    pub fn new(client: &'a Client, reference: &'a dyn Reference, folder: &'a Path) -> Self {
        let (vocabulary, noise) = (Vocabulary::new(reference.model()), RefCell::default());
        Self {
            client,
            reference,
            vocabulary,
            folder,
            dumps: Cell::new(0),
            precision: Precision::Bf16,
            floor: 0.0,
            noise,
        }
    }

    /// `None` if the answer has no log-probabilities.
    pub fn try_ask(&self, request: &Request) -> Result<Option<Answer>> {
        Ok(Answer::parse(&self.client.post(request.path(), &request.0)?, &self.vocabulary))
    }

    pub fn ask(&self, request: &Request) -> Result<Answer> {
        self.try_ask(request)?.with_context(|| no_logprobs(self.client))
    }

    pub fn ask_all(&self, trial: &Trial) -> Result<Vec<Answer>> {
        if !trial.at_once {
            return trial.requests.iter().map(|request| self.ask(request)).collect();
        }
        let client = self.client;
        let bodies: Vec<_> = std::thread::scope(|scope| {
            let sending = trial.requests.iter().map(|request| scope.spawn(|| client.post(request.path(), &request.0)));
            Vec::from_iter(sending).into_iter().map(|thread| thread.join().expect("sending does not panic")).collect()
        });
        let parse = |body: Result<_>| Answer::parse(&body?, &self.vocabulary).with_context(|| no_logprobs(client));
        bodies.into_iter().map(parse).collect()
    }

    /// Settles the precision by which all later answers are judged. Gives what the rounding looks like, if anything.
    pub fn calibrate(
        &mut self,
        prompt: &Prompt,
        answer: &Answer,
        stated: Option<Precision>,
    ) -> Result<Option<Precision>> {
        let mut seen = None;
        for precision in stated.map_or(vec![Precision::Bf16, Precision::Q8, Precision::Q4], |stated| vec![stated]) {
            let (sample, report) = self.compare(prompt, answer, false, Some(precision))?;
            // Nothing is coarser than q4, so whatever passes there is taken for it.
            let is_last = stated.is_some() || precision == Precision::Q4;
            seen = looks_like(&report).or((is_last && !sample.is_wrong).then_some(precision));
            let floor = report.tap_report(Site::Logits).map_or(0.0, |tap| tap.floor as f32);
            if seen.is_some() || stated.is_some() || precision == Precision::Bf16 {
                (self.precision, self.floor) = (precision, floor);
            }
            if seen.is_some() {
                self.noise.replace(Noise::of(&sample.errors));
                break;
            }
        }
        // A server that computes in f32 may still take a 16-bit kernel for some requests.
        if stated.is_none() && seen == Some(Precision::F32) {
            (self.precision, self.floor) = (Precision::F16, self.floor / 8.0);
        }
        Ok(seen)
    }

    /// Measuring a floor costs more than the reference itself, so it is spared for an answer that is like the others.
    pub fn judge(&self, prompt: &Prompt, answer: &Answer) -> Result<Sample> {
        let mut sample = self.measure(prompt, answer)?;
        if !self.noise.borrow().covers(&Noise::of(&sample.errors), self.floor) {
            sample = self.judge_in_full(prompt, answer, false)?;
        }
        if !sample.is_wrong {
            self.noise.borrow_mut().learn(Noise::of(&sample.errors));
        }
        Ok(sample)
    }

    /// With the reference's floor. `as_steps` makes decode steps of the answer's tokens.
    pub fn judge_in_full(&self, prompt: &Prompt, answer: &Answer, as_steps: bool) -> Result<Sample> {
        Ok(self.compare(prompt, answer, as_steps, Some(self.precision))?.0)
    }

    /// The errors alone, with no verdict.
    pub fn measure(&self, prompt: &Prompt, answer: &Answer) -> Result<Sample> {
        Ok(Sample { is_wrong: false, ..self.compare(prompt, answer, false, None)?.0 })
    }

    /// Dumps of the prompt's ids alone, the reference's and these.
    pub fn dump_ids(&self, prompt: &Prompt, ids: &[i64]) -> Result<[PathBuf; 2]> {
        let [reference, ours] = self.new_folders();
        self.reference.dump(&Run { prompt, counted: None, then: &[], as_steps: false, floors: &[] }, &reference)?;
        let mut writer = DumpWriter::create(&ours)?;
        writer.append_ids(Site::Ids, &narrow(ids))?;
        writer.finish(Manifest::default())?;
        Ok([reference, ours])
    }

    fn compare(
        &self,
        prompt: &Prompt,
        answer: &Answer,
        as_steps: bool,
        precision: Option<Precision>,
    ) -> Result<(Sample, Report)> {
        ensure!(
            answer.has_rows(),
            "{} names tokens that the model doesn't have; is it serving MODEL?",
            self.client.url()
        );
        let [reference, ours] = self.new_folders();
        let floors = Vec::from_iter(precision.filter(|&precision| precision != Precision::F32));
        self.reference.dump(
            &Run { prompt, counted: answer.prompt_tokens, then: answer.fed(), as_steps, floors: &floors },
            &reference,
        )?;
        let ids = Dump::open(&reference)?.tensor(Site::Ids).context("the reference dumped no ids")?.to_i64();
        let length = ids.len() - if as_steps { 0 } else { answer.fed().len() };
        write(&ours, &ids, length, answer)?;

        let options = Options { precision, ..Options::default() };
        let pair = Pair::open(&reference, &ours, &options)?;
        let report = compare(&pair, &options)?;
        let errors = report.tap_report(Site::Logits).map(|tap| tap.errors.clone()).unwrap_or_default();
        let is_wrong = report.verdict == Verdict::Diverged;
        Ok((
            Sample { prompt: prompt.clone(), answer: answer.clone(), reference, ours, length, errors, is_wrong },
            report,
        ))
    }

    fn new_folders(&self) -> [PathBuf; 2] {
        self.dumps.update(|count| count + 1);
        ["reference", "server"].map(|side| self.folder.join(format!("{side}-{}", self.dumps.get())))
    }
}

pub(crate) fn no_logprobs(client: &Client) -> String {
    format!(
        "{} gives no log-probabilities of its best tokens, so its answers can't be judged; switch them on, or dump the \
         engine and run `layerbisect check MODEL OURS`",
        client.url()
    )
}

/// The precision whose rounding the first tap of the layers shows. `None` if that is more than the report allowed for.
pub fn looks_like(report: &Report) -> Option<Precision> {
    let first = report.taps.iter().find(|tap| tap.tap.site.stage() == Stage::Layers && tap.floor > 0.0)?;
    let share = first.median / first.floor;
    let finer = SHARE_OF_BF16.into_iter().find(|&(_, most)| report.precision == Precision::Bf16 && share < most);
    finer.map(|(precision, _)| precision).or((share <= LIKE_A_FLOOR).then_some(report.precision))
}

/// The server's rows as a dump. `ids` are the reference's, of which the prompt has `length`.
fn write(folder: &Path, ids: &[i64], length: usize, answer: &Answer) -> Result<()> {
    let mut writer = DumpWriter::create(folder)?;
    writer.append_ids(Site::Ids, &narrow(ids))?;
    let has_prompt_rows = answer.prompt_rows.len() == length - 1;
    let mut rows = if has_prompt_rows { answer.prompt_rows.clone() } else { vec![Row::new(); length - 1] };
    rows.extend(answer.rows.iter().cloned());
    let (of_prompt, of_steps) = rows.split_at(ids.len());
    for (decode, rows) in [(false, of_prompt), (true, of_steps)].into_iter().filter(|(_, rows)| !rows.is_empty()) {
        let filled = |row: &Row| row.clone().into_iter().chain([(-1, f32::NEG_INFINITY); TOP_K]).take(TOP_K);
        let (best, logprobs): (Vec<i64>, Vec<f32>) = rows.iter().flat_map(filled).unzip();
        writer.append_top_k(decode, &narrow(&best), &logprobs)?;
    }
    if !of_steps.is_empty() {
        writer.append_ids(Site::Ids.tap(true), &narrow(answer.fed()))?;
    }
    Ok(writer.finish(Manifest::default())?)
}

fn narrow(ids: &[i64]) -> Vec<i32> {
    ids.iter().map(|&id| id as i32).collect()
}
