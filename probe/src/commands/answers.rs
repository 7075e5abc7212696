//! What a run prints, for people or as JSON.

use std::time::Duration;

use layerbisect_dump::Tap;
use serde_json::json;

use crate::cli::RunArgs;
use crate::device;
use crate::models::Model;
use crate::run::{AttentionPath, Outcome, Timing};

pub struct Answers<'a> {
    pub model: &'a Model,
    pub args: &'a RunArgs,
    /// The name in a suite.
    pub case: Option<&'a str>,
    pub rows: usize,
    pub row_values: usize,
    pub attention: Option<AttentionPath>,
    /// One for each request.
    pub outcomes: Vec<Outcome>,
    pub difference: Option<Difference>,
}

/// Where a request first left the first one.
#[derive(Clone, Copy)]
pub struct Difference {
    /// Counted from 1.
    pub request: usize,
    pub tap: Tap,
}

impl Answers<'_> {
    pub fn as_text(&self) -> String {
        let (Self { args, rows, row_values, .. }, last, mut lines) = (self, self.last(), Vec::new());
        if args.rows_argmax {
            lines.push(last.choices.iter().fold("rows-argmax:".to_owned(), |line, id| line + &format!(" {id}")));
        }
        if args.decode > 0 {
            lines.push(self.text(last).replace(|c: char| c.is_control() && !c.is_whitespace(), "\u{fffd}"));
        }
        if let Some(dump) = &args.dump {
            lines.push(format!(
                "dumped {rows} ids, 3 x {rows} positions and {row_values} row values to {}",
                dump.display()
            ));
        }
        if let ([], [.., next]) = (&lines[..], &last.choices[..]) {
            lines.push(format!("{rows} rows; the next token is {next} {:?}", self.model.tokenizer.decode(&[*next])));
        }
        if args.repeat.is_some() {
            lines.extend((1..).zip(&self.outcomes).map(|(number, outcome)| timing_line(number, outcome)));
        }
        match self.difference {
            Some(Difference { request, tap }) => {
                lines.push(format!("not identical: request {request} first differs at {tap}"))
            }
            None if self.outcomes.len() > 1 => lines.push(format!("all {} results are identical", self.outcomes.len())),
            None => {}
        }
        lines.join("\n") + "\n"
    }

    pub fn as_json(&self) -> String {
        let each = |part: fn(Timing) -> Duration| {
            Vec::from_iter(self.outcomes.iter().map(|one| milliseconds(part(one.timing))))
        };
        let mut rates: Vec<f64> = self.outcomes.iter().filter_map(decode_rate).collect();
        rates.sort_by(f64::total_cmp);
        let object = json!({
            "case": self.case,
            "text": self.text(self.last()),
            "identical": self.difference.is_none(),
            "first_difference": self.difference.map(|first| json!({"request": first.request, "tap": first.tap})),
            "expected": self.args.expect.as_ref().map(|_| self.unexpected().is_none()),
            "ttft_ms": each(Timing::to_first_token),
            "preprocess_ms": each(|timing| timing.preprocess),
            "tower_ms": each(|timing| timing.tower),
            "prefill_ms": each(|timing| timing.prefill),
            "decode_tok_s": rates.get(rates.len() / 2),
            "rows": self.rows,
            "cached_rows": Vec::from_iter(self.outcomes.iter().map(|outcome| outcome.cached_rows)),
            "rows_argmax": self.args.rows_argmax.then_some(&self.last().choices),
            "device": device::name(self.model.device),
            "dtype": self.args.dtype,
            "attention": self.attention.as_ref().map(AttentionPath::to_string),
            "commit": option_env!("LAYERBISECT_COMMIT"),
        });
        format!("{object}\n")
    }

    /// The reasons to exit with 1.
    pub fn failures(&self) -> impl Iterator<Item = String> {
        let differing = self.difference.map(|_| "--repeat: the results are not identical".to_owned());
        differing.into_iter().chain(self.unexpected())
    }

    fn unexpected(&self) -> Option<String> {
        let expected = self.args.expect.as_ref()?;
        let mut texts = self.outcomes.iter().map(|outcome| self.text(outcome));
        let text = texts.find(|text| !text.to_lowercase().contains(&expected.to_lowercase()))?;
        Some(format!("--expect: the answer {text:?} does not contain {expected:?}"))
    }

    fn last(&self) -> &Outcome {
        self.outcomes.last().expect("at least one request")
    }

    fn text(&self, outcome: &Outcome) -> String {
        self.model.tokenizer.decode(&outcome.decoded)
    }
}

fn timing_line(number: usize, outcome: &Outcome) -> String {
    let timing = outcome.timing;
    let [total, preprocess, tower, prefill] =
        [timing.to_first_token(), timing.preprocess, timing.tower, timing.prefill].map(milliseconds);
    let mut line = format!(
        "request {number}: first token in {total:.1} ms (preprocess {preprocess:.1}, tower {tower:.1}, prefill {prefill:.1})"
    );
    line.extend(decode_rate(outcome).map(|rate| format!(", decode {rate:.1} tokens/s")));
    line.extend((outcome.cached_rows > 0).then(|| format!(", {} rows from the cache", outcome.cached_rows)));
    line
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

fn decode_rate(outcome: &Outcome) -> Option<f64> {
    (!outcome.decoded.is_empty()).then(|| outcome.decoded.len() as f64 / outcome.timing.decode.as_secs_f64())
}
