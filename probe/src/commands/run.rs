//! `probe MODEL INPUT`: a request, printed and dumped.

use std::collections::btree_map::{BTreeMap, Entry};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use layerbisect_dump::{DumpWriter, Manifest, Site};

use super::answers::{Answers, Difference};
use super::checks::{check_taps, is_idle, open_source};
use crate::cli::{Cli, RunArgs, read_cases};
use crate::faults::Faults;
use crate::inputs::Request;
use crate::models::{Model, TowerMask};
use crate::progress::{note, say, without_notes};
use crate::rounding::Rounding;
use crate::run::{AttentionPath, Ending, Feed, Fingerprints, Forward, Outcome, PrefixCache, Recorder, describe};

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
    let passed = match &cli.suite {
        Some(path) => run_suite(path, cli, &mut models)?,
        None => Job::prepare(cli, &mut models)?.run(None, &mut None)?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn run_suite(path: &Path, cli: &Cli, models: &mut Models) -> Result<bool> {
    let cases = read_cases(path, cli)?;
    healthy_model(&cases[0].cli, models)?;
    let place = |name: &str| format!("{}: case {name}", path.display());
    // Every case is checked before any dump is replaced, and read again in its turn: all their pictures may not fit.
    for case in &cases {
        without_notes(|| Job::prepare(&case.cli, models).map(drop)).with_context(|| place(&case.name))?;
    }
    let (mut passed, mut cache, mut cached_with) = (true, None, None);
    for case in &cases {
        note(format!("case {}", case.name));
        let job = Job::prepare(&case.cli, models).with_context(|| place(&case.name))?;
        let settings = job.cache_settings();
        if settings.is_none() || settings != cached_with {
            (cache, cached_with) = (None, settings);
        }
        passed &= job.run(Some(&case.name), &mut cache).with_context(|| place(&case.name))?;
    }
    Ok(passed)
}

fn healthy_model<'m>(cli: &Cli, models: &'m mut Models) -> Result<&'m Model> {
    if cli.model.name.is_none() && models.is_empty() {
        note("using the built-in model, a tiny MiniCPM-V 4.7 with random weights");
    }
    Ok(match models.entry(cli.model.downsample.clone()) {
        Entry::Occupied(loaded) => loaded.into_mut(),
        Entry::Vacant(place) => place.insert(cli.model.load(None)?),
    })
}

impl<'a> Job<'a> {
    fn prepare(cli: &'a Cli, models: &mut Models) -> Result<Self> {
        let (args, request) = (&cli.run, cli.input.read()?);
        ensure!(args.expect.is_none() || args.decode > 0, "--expect needs an answer to look in; pass --decode N");
        let source = cli.input.inputs_from.as_deref().map(|path| open_source(path, args)).transpose()?;
        let healthy = healthy_model(cli, models)?;
        check_taps(&args.taps, healthy)?;
        let mut faults =
            Faults(args.fault.iter().map(|flag| flag.resolve(healthy, args.chunk)).collect::<Result<_>>()?);
        if uses_prefix_cache(args, &faults) {
            faults.use_real_prefix_cache();
        }
        let mut model = faults.model(healthy);
        match model.vision.as_mut().and_then(|vision| vision.tower.padding.as_mut()) {
            Some(mask) => *mask = args.tower_mask,
            None if args.tower_mask == TowerMask::Auto => {}
            None => note("--tower-mask has no effect: this model never pads a crop"),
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
        ensure!(
            !faults.edits_cache_key() || !feed.prompt.crops.is_empty(),
            "--fault prefix-cache-ignores-image finds nothing to change in a request without a picture"
        );
        for idle in faults.0.iter().filter(|injection| is_idle(injection, &model, &feed)) {
            note(format!("--fault {} finds nothing to change in this request", idle.fault.id));
        }
        Ok(Self { cli, model, faults, request, feed })
    }

    /// Returns whether all that was to be checked holds.
    fn run(&self, case: Option<&str>, cache: &mut PrefixCache) -> Result<bool> {
        let Self { cli, model, request, feed, .. } = self;
        let attention = AttentionPath::of(model, &feed.prompt);
        let can_pad = model.vision.as_ref().is_some_and(|vision| vision.tower.padding.is_some());
        attention.iter().filter(|_| can_pad && !feed.prompt.crops.is_empty()).for_each(note);
        // Only now, with all input checked, may an earlier dump go.
        let mut writer = cli.run.dump.as_ref().map(DumpWriter::create).transpose()?;
        let mut recorder = Recorder::new(writer.as_mut(), &cli.run.taps);
        let (outcomes, difference) = self.serve(cache, &mut recorder)?;
        let (manifest, row_values) = (describe(model, &feed.prompt.crops, &recorder.mentioned), recorder.row_values);
        if let Some(writer) = writer {
            finish_dump(writer, manifest, cli, request.as_ref())?;
        }
        let rows = feed.prompt.ids.len();
        let answers = Answers { model, args: &cli.run, case, rows, row_values, attention, outcomes, difference };
        super::print(&if cli.compare.json { answers.as_json() } else { answers.as_text() })?;
        Ok(answers.failures().inspect(|failure| say(format!("failed: {failure}"))).count() == 0)
    }

    /// Sends the request as often as was asked. The dump is of the last.
    fn serve(&self, cache: &mut PrefixCache, recorder: &mut Recorder) -> Result<(Vec<Outcome>, Option<Difference>)> {
        let Self { cli, model, faults, .. } = self;
        let (args, count) = (&cli.run, cli.run.repeat.unwrap_or(1));
        let forward = Forward {
            model,
            hooks: faults,
            rounding: model.as_its_engine(Rounding::to(args.dtype)),
            chunk: args.chunk,
            ending: ending(cli),
        };
        let mut cache = uses_prefix_cache(args, faults).then_some(cache);
        let mut send = |request: Option<&Request>, recorder: &mut Recorder| {
            let start = Instant::now();
            let feed = request.map(|request| Feed::from_request(model, request, faults, args.decode)).transpose()?;
            let tokenising = start.elapsed();
            let mut outcome = forward.run(feed.as_ref().unwrap_or(&self.feed), cache.as_deref_mut(), recorder)?;
            outcome.timing.preprocess += tokenising;
            anyhow::Ok(outcome)
        };
        // A wrong key shows only after a request with other pictures.
        if faults.edits_cache_key() {
            recorder.start_request(false, false);
            send(self.request.as_ref().map(Request::with_negatives).as_ref(), recorder)?;
        }

        let (mut outcomes, mut first, mut difference) = (Vec::new(), None::<Fingerprints>, None);
        for number in 1..=count {
            recorder.start_request(number == count, count > 1);
            outcomes.push(send(self.request.as_ref().filter(|_| is_timed(cli)), recorder)?);
            match (&first, recorder.fingerprints.take()) {
                (Some(first), Some(later)) => {
                    difference = difference
                        .or_else(|| Some(Difference { request: number, tap: first.first_difference(&later)? }));
                }
                (_, taken) => first = taken,
            }
        }
        Ok((outcomes, difference))
    }

    /// What a cached prefix depends on besides its key, if another job may have the prefix at all. A dump needs its
    /// own run of every row, and no key covers another dump's image rows.
    fn cache_settings(&self) -> Option<impl PartialEq + use<'a>> {
        let RunArgs { dump, dtype, chunk, tower_mask, rows_argmax, .. } = &self.cli.run;
        let settings =
            (self.cli.model.downsample.clone(), self.faults.to_string(), *dtype, *chunk, *tower_mask, *rows_argmax);
        (dump.is_none() && self.request.is_some()).then_some(settings)
    }
}

fn uses_prefix_cache(args: &RunArgs, faults: &Faults) -> bool {
    args.prefix_cache || faults.edits_cache_key()
}

fn is_timed(cli: &Cli) -> bool {
    cli.run.repeat.is_some() || cli.compare.json
}

fn ending(cli: &Cli) -> Option<Ending> {
    match (cli.run.rows_argmax, cli.run.decode > 0 || cli.run.dump.is_none() || is_timed(cli)) {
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
