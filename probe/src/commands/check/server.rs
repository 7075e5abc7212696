//! `layerbisect check MODEL --server URL`.

use std::fs::OpenOptions;
use std::io::{ErrorKind, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use layerbisect_compare::{
    Cause, CauseValue, Explanation, Options, PrecisionSource, Report, Trigger, TriggerKind, Verdict,
};
use layerbisect_dump::Site;
use layerbisect_server::{Client, Outcome, Plan, Prompt, Reference, Trial, hunt};
use serde_json::json;

use super::reference::Scorer;
use super::{Cache, chats, model_of_reference, open_checkpoint, say_rounding};
use crate::checkpoint::Checkpoint;
use crate::cli::{CheckCli, SearchArgs};
use crate::commands::explain::Explain;
use crate::inputs::{Request, read_json};
use crate::progress::{self, note};

const TIMEOUT: Duration = Duration::from_secs(600);

/// Once the trigger is known, the search for its cause can't change the verdict, and so gets no longer by default.
const SEARCH_TIME: Duration = Duration::from_secs(300);

pub fn run(cli: &CheckCli, url: &str, cache: &Cache) -> Result<ExitCode> {
    let client = Client::new(url, cli.server.timeout.unwrap_or(TIMEOUT))?;
    let checkpoint = open_checkpoint(cli, &Vec::from_iter(cli.server.replay.as_deref()))?;
    let workspace = cache.workspace()?;
    let outcome = test(cli, &client, &checkpoint, workspace.path())?;

    let time_limit = cli.search.time_limit.or(outcome.served.trigger.as_ref().map(|_| SEARCH_TIME));
    let search = SearchArgs { time_limit, ..cli.search.clone() };
    let options = Options { precision: Some(outcome.precision), ..cli.compare.clone() };
    let explain =
        Explain { model: &model_of_reference(cli), search: &search, options: &options, adapts_precision: false };
    let mut explained = explain.run(&outcome.reference, &outcome.ours)?;
    add_outcome(cli, outcome, &mut explained.report);
    cache.trim();
    explained.emit(&options)
}

fn test(cli: &CheckCli, client: &Client, checkpoint: &Checkpoint, folder: &Path) -> Result<Outcome> {
    let read_trial = |path: &PathBuf| {
        Trial::parse(&read_json(path)?).with_context(|| format!("--replay {}: is no saved request", path.display()))
    };
    let replay = cli.server.replay.as_ref().map(read_trial).transpose()?;
    let request = cli.input.read()?;
    let has_pictures = !request.pictures.is_empty();
    ensure!(
        !(request.raw && has_pictures),
        "--raw can't be used with --server and a picture, which only a chat can hold"
    );
    client.check_connection()?;

    let scorer = Scorer::start(cli, checkpoint, true)?;
    let has_tower = scorer.model().has_tower;
    ensure!(has_tower || !has_pictures, "{}: is a text-only model, so it takes no picture", checkpoint.name);
    let own = match cli.input.has_text() && !has_pictures {
        true if request.raw => Some(Prompt::Ids(scorer.tokenise(&request.prompt)?)),
        true => Some(Prompt::Chat(chats::as_sent(&request)?)),
        false => None,
    };
    let pictured =
        if has_pictures { Some(request) } else { (has_tower && !cli.input.none).then(chats::with_own_picture) };
    let both = |request: Request| anyhow::Ok([chats::as_sent(&request)?, chats::as_sent(&request.with_negatives())?]);

    let bar = progress::ticking_bar("server");
    let on_stage = |stage: &str, done: usize, all: usize| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
        bar.set_message(stage.to_owned());
        if !std::io::stderr().is_terminal() {
            note(format!("trying {stage}"));
        }
    };
    let plan = Plan {
        served_name: cli.server.served_name.clone(),
        model_name: cli.model.name.clone().unwrap_or_default(),
        precision: cli.compare.precision,
        longest: cli.server.longest.map(|tokens| tokens as usize),
        own,
        pictures: pictured.map(both).transpose()?,
        replay,
        seed: cli.server.seed,
        folder,
        on_stage: &on_stage,
    };
    hunt(client, &scorer, &plan)
}

fn add_outcome(cli: &CheckCli, outcome: Outcome, report: &mut Report) {
    let Outcome { mut served, trial, token_counts, looks_like, notices, .. } = outcome;
    if let Some(counts) = token_counts {
        add_token_counts(report, counts);
    }
    if served.trigger.is_none() && report.verdict == Verdict::Diverged {
        let when = "For an ordinary request, though the error is small enough to pass for rounding.";
        served.passed.clear();
        served.trigger = Some(Trigger::new(TriggerKind::Always, when.into()));
    }
    let has_cause = report.explanation.as_ref().is_some_and(|explanation| explanation.cause.is_some());
    if let Some(trigger) = &mut served.trigger {
        match cli.server.replay.clone().map_or_else(|| save(cli, &served.url, &trial), Ok) {
            Ok(file) => (trigger.replay, trigger.file) = (Some(replay_command(cli, &served.url, &file)), Some(file)),
            Err(error) => report.notices.push(format!("The failing request was not saved: {error:#}.")),
        }
        let advice = if has_cause { "Make that change, and restart the server." } else { trigger.advice() };
        report.next = format!("{advice} The replay shows whether it is mended.");
    } else if report.verdict != Verdict::Inconclusive {
        report.next =
            "To test more, pass a request that you doubt, as in --messages FILE, or a larger --longest.".into();
    }
    match cli.compare.precision {
        Some(_) => {}
        // The ids alone show no rounding.
        None if report.tap == Some(Site::Ids.into()) => report.precision_source = PrecisionSource::Assumed,
        None => say_rounding(report, looks_like),
    }
    report.notices.extend(notices);
    report.unchecked.clear();
    report.details.server = Some(served);
}

/// For a server that gives only the number of a prompt's tokens.
fn add_token_counts(report: &mut Report, [expected, counted]: [usize; 2]) {
    let cause = Cause {
        id: "token-count".into(),
        value: Some(CauseValue::Integer(counted as i64)),
        layers: Vec::new(),
        explained: 1.0,
        what: "The server has another chat template or tokenizer, or cuts a picture into another number of rows."
            .into(),
        evidence: format!("It counts {counted} tokens in the prompt, where the reference has {expected}."),
        fix: "Give the server the checkpoint's own chat template and processor settings.".into(),
    };
    report.taps.clear();
    report.diverge_at(Site::Ids.into(), None);
    report.explanation = Some(Explanation { cause: Some(cause.clone()), causes: vec![cause], step: None });
}

/// Into a new file of the current folder, so that none is ever replaced.
fn save(cli: &CheckCli, url: &str, trial: &Trial) -> Result<PathBuf> {
    let mut number = 1;
    loop {
        let path = PathBuf::from(format!(
            "failing-request{}.json",
            if number > 1 { format!("-{number}") } else { String::new() }
        ));
        match OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            file => {
                let mut saved = json!({"replay": replay_command(cli, url, &path)});
                saved.as_object_mut().expect("an object").append(json!(trial).as_object_mut().expect("an object"));
                file.and_then(|mut file| writeln!(file, "{saved}")).with_context(|| path.display().to_string())?;
                return Ok(path);
            }
        }
    }
}

fn replay_command(cli: &CheckCli, url: &str, file: &Path) -> String {
    let mut words = vec!["layerbisect".into(), "check".into(), cli.model.name.clone().unwrap_or_default()];
    let mut add =
        |flag: &str, value: Option<String>| words.extend(value.into_iter().flat_map(|value| [flag.into(), value]));
    add("--server", Some(url.into()));
    add("--revision", cli.model.revision.clone());
    add("--downsample", cli.model.downsample.clone());
    add("--precision", cli.compare.precision.map(|precision| precision.to_string()));
    add("--served-name", cli.server.served_name.clone());
    cli.model.weights.iter().for_each(|path| add("--weights", Some(path.display().to_string())));
    add("--replay", Some(file.display().to_string()));
    words.extend(cli.input.no_slices.then(|| "--no-slices".into()));
    words.extend(cli.search.trust_remote_code.then(|| "--trust-remote-code".into()));
    shlex::try_join(words.iter().map(String::as_str)).expect("no argument of a program holds a null")
}
