//! Turns `--suite FILE` into one command line for each case.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use serde::Deserialize;

use super::{Cli, ModelArgs};
use crate::inputs::read_json;

#[derive(Deserialize)]
struct Suite {
    cases: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    #[serde(default)]
    args: Vec<String>,
}

pub struct Case {
    pub name: String,
    pub cli: Cli,
}

/// `common` is this process's command line, which applies to every case.
pub fn read_cases(path: &Path, common: &Cli) -> Result<Vec<Case>> {
    let file = path.display();
    let wanted = || format!(r#"{file} wants {{"cases": [{{"name": "cat", "args": ["--image", "cat.png"]}}]}}"#);
    let entries = Suite::deserialize(read_json(path)?).with_context(wanted)?.cases;
    ensure!(!entries.is_empty(), wanted());
    let mut cases: Vec<Case> = Vec::new();
    for Entry { name, args } in entries {
        ensure!(is_folder_name(&name), "{file}: the name {name:?} may hold only letters, digits, spaces and _ . + -");
        let is_new = cases.iter().all(|case| case.name.to_lowercase() != name.to_lowercase());
        ensure!(is_new, "{file} has two cases named {name}");
        let mut cli = parse_case(args, common).with_context(|| format!("{file}: case {name}"))?;
        cli.input.find_own_paths_in(path.parent().unwrap_or(path), &common.input);
        cli.run.dump.iter_mut().for_each(|dump| dump.push(&name));
        cases.push(Case { name, cli });
    }
    Ok(cases)
}

fn is_folder_name(name: &str) -> bool {
    let is_letter = |c: char| c.is_alphanumeric() || c == '_';
    name.starts_with(is_letter) && name.chars().all(|c| is_letter(c) || ".+ -".contains(c))
}

fn parse_case(args: Vec<String>, common: &Cli) -> Result<Cli> {
    let case =
        Cli::try_parse_from(std::env::args_os().chain(args.into_iter().map(OsString::from))).map_err(|error| {
            let message = error.to_string();
            let problem = message.strip_prefix("error: ").and_then(|text| text.split("\n\n").next());
            anyhow!(
                "{}",
                problem.unwrap_or("its flags must describe a run").split_whitespace().collect::<Vec<_>>().join(" ")
            )
        })?;
    let model = ModelArgs { downsample: common.model.downsample.clone(), ..case.model.clone() };
    ensure!(
        model == common.model && case.suite == common.suite && case.run.dump == common.run.dump,
        "the model, its device and weights, --suite and --dump are the same for all cases; give them on the command line"
    );
    Ok(case)
}
