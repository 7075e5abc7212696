//! `probe MODEL INPUT`: one forward, printed and dumped.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use layerbisect_dump::{Dump, DumpWriter, Manifest, Site};

use crate::cli::{Cli, RunArgs, read_cases};
use crate::faults::Faults;
use crate::inputs::Request;
use crate::models::{Model, TowerMask};
use crate::rounding::Rounding;
use crate::run::{Ending, Feed, Forward, Outcome, Recorder, describe};

/// One request, checked and ready to run.
struct Job<'a> {
    cli: &'a Cli,
    model: Model,
    faults: Faults,
    request: Option<Request>,
    feed: Feed,
}

/// The healthy model for each `--downsample` that was asked for.
type Models = BTreeMap<Option<String>, Model>;

pub fn run(cli: &Cli) -> Result<ExitCode> {
    let mut models = Models::new();
    let Some(path) = &cli.suite else { return Job::prepare(cli, &mut models)?.run() };
    let cases = read_cases(path, cli)?;
    let place = |name: &str| format!("{}: case {name}", path.display());
    let jobs = cases.iter().map(|case| Job::prepare(&case.cli, &mut models).with_context(|| place(&case.name)));
    for (case, job) in cases.iter().zip(jobs.collect::<Result<Vec<_>>>()?) {
        eprintln!("note: case {}", case.name);
        job.run().with_context(|| place(&case.name))?;
    }
    Ok(ExitCode::SUCCESS)
}

impl<'a> Job<'a> {
    fn prepare(cli: &'a Cli, models: &mut Models) -> Result<Self> {
        let (args, request) = (&cli.run, cli.input.read()?);
        let source = cli.input.inputs_from.as_deref().map(|path| open_source(path, args)).transpose()?;
        if cli.model.name.is_none() && models.is_empty() {
            eprintln!("note: using the built-in model, a tiny MiniCPM-V 4.7 with random weights");
        }
        let healthy = match models.entry(cli.model.downsample.clone()) {
            Entry::Occupied(loaded) => loaded.into_mut(),
            Entry::Vacant(place) => place.insert(cli.model.load(None, None)?),
        };
        let faults = Faults(args.fault.iter().map(|flag| flag.resolve(healthy, args.chunk)).collect::<Result<_>>()?);
        let mut model = faults.model(healthy);
        match model.vision.as_mut().and_then(|vision| vision.tower.padding.as_mut()) {
            Some(mask) => *mask = args.tower_mask,
            None if args.tower_mask == TowerMask::Auto => {}
            None => eprintln!("note: --tower-mask has no effect: this model never pads a crop"),
        }
        let (feed, request) = match &source {
            Some(dump) => {
                let feed = Feed::from_dump(&model, dump, &faults, args.decode);
                (feed.with_context(|| format!("--inputs-from {}", dump.path().display()))?, None)
            }
            None => {
                let request = cli.input.complete(request, &model)?;
                (Feed::from_request(&model, &request, &faults, args.decode)?, Some(request))
            }
        };
        Ok(Self { cli, model, faults, request, feed })
    }

    fn run(&self) -> Result<ExitCode> {
        let Self { cli, model, faults, request, feed } = self;
        let args = &cli.run;
        let padded = model.vision.as_ref().map(|vision| &vision.tower).filter(|tower| tower.padding.is_some());
        if let Some(path) = padded.and_then(|tower| tower.describe_attention(&feed.prompt.grids(), model.device)) {
            eprintln!("note: tower: {path}");
        }
        // Only now, with all input checked, may an earlier dump go.
        let mut writer = args.dump.as_ref().map(DumpWriter::create).transpose()?;
        let mut recorder = Recorder::new(writer.as_mut(), &args.taps);
        let rounding = Rounding::to(args.dtype);
        let forward = Forward { model, faults, rounding, chunk: args.chunk, ending: ending(args) };
        let outcome = forward.run(feed, &mut recorder)?;
        let manifest = describe(model, &feed.prompt.crops, &recorder.mentioned);
        if let Some(writer) = writer {
            finish_dump(writer, manifest, cli, request.as_ref())?;
        }
        super::print(&report(model, args, feed.prompt.ids.len(), &outcome))
    }
}

fn open_source(path: &Path, args: &RunArgs) -> Result<Dump> {
    let target = args.dump.as_ref().and_then(|dump| dump.canonicalize().ok());
    ensure!(
        target.is_none() || target != path.canonicalize().ok(),
        "--dump would replace --inputs-from; use another folder"
    );
    Ok(Dump::open(path)?)
}

fn ending(args: &RunArgs) -> Option<Ending> {
    match (args.rows_argmax, args.decode > 0 || args.dump.is_none()) {
        (true, _) => Some(Ending::AllLogits),
        (false, needs_a_token) => needs_a_token.then_some(Ending::LastLogits),
    }
}

fn finish_dump(mut writer: DumpWriter, mut manifest: Manifest, cli: &Cli, request: Option<&Request>) -> Result<()> {
    (manifest.chunk, manifest.precision) = (Some(cli.run.chunk), Some(cli.run.dtype));
    manifest.device = Some(crate::device::name(cli.model.device));
    manifest.request = request.map(Request::describe).transpose()?.unwrap_or_default();
    manifest.request.downsample = cli.model.downsample.clone();
    manifest.request.inputs_from = cli.input.inputs_from.as_ref().map(|path| path.display().to_string());
    if let Some(request) = request {
        // Goldens have no picture tap, and stay small without the pictures.
        let picture_taps = [Site::Pixels, Site::VisionEmbed, Site::VisionLayer(0), Site::Pooled];
        if picture_taps.into_iter().any(|site| cli.run.taps.contains(site)) {
            for picture in request.all_pictures() {
                writer.add_picture(&picture.file()?, picture.extension)?;
            }
        }
    }
    Ok(writer.finish(manifest)?)
}

fn report(model: &Model, args: &RunArgs, rows: usize, outcome: &Outcome) -> String {
    let mut lines = Vec::new();
    if args.rows_argmax {
        lines.push(outcome.choices.iter().fold("rows-argmax:".to_owned(), |line, id| line + &format!(" {id}")));
    }
    if args.decode > 0 {
        let text = model.tokenizer.decode(&outcome.decoded);
        lines.push(text.replace(|c: char| c.is_control() && !c.is_whitespace(), "\u{fffd}"));
    }
    if let Some(dump) = &args.dump {
        let values = outcome.row_values;
        lines.push(format!("dumped {rows} ids, 3 x {rows} positions and {values} row values to {}", dump.display()));
    }
    if let ([], [.., next]) = (&lines[..], &outcome.choices[..]) {
        lines.push(format!("{rows} rows; the next token is {next} {:?}", model.tokenizer.decode(&[*next])));
    }
    lines.join("\n") + "\n"
}
