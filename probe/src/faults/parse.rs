//! `--fault ID[:FORM][=VALUE][@LAYERS]`.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{Result, ensure};
use layerbisect_dump::words::ranges;

use super::{Fault, Injection, Setting, Values, named};
use crate::models::Model;

/// What the flag says, before there is a model to check it against.
#[derive(Clone)]
pub struct FaultFlag {
    fault: &'static Fault,
    form: Option<&'static str>,
    value: Option<Setting>,
    layers: Option<Layers>,
}

#[derive(Clone)]
enum Layers {
    All,
    These(BTreeSet<usize>),
}

impl FromStr for FaultFlag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, layers) = split(text, '@');
        let (text, value) = split(text, '=');
        let (id, form) = split(text, ':');
        let fault = named(id).ok_or(format!("there is no fault `{id}`; see --list-faults"))?;
        Ok(Self {
            fault,
            form: form.map(|form| choose(form, fault.forms, &format!("{id} has no form"))).transpose()?,
            value: value.map(|value| parse_value(fault, value)).transpose()?,
            layers: layers.map(parse_layers).transpose()?,
        })
    }
}

impl FaultFlag {
    pub fn resolve(&self, model: &Model, chunk: usize) -> Result<Injection> {
        let Fault { id, needs, .. } = self.fault;
        let architecture = &model.architecture;
        ensure!(self.fault.applies_to(model), "--fault {id} is for models with {}; this is {architecture}", needs.what);
        let default = self.fault.default_setting(model, chunk);
        let setting = Setting { form: self.form.unwrap_or(default.form), ..self.value.unwrap_or(default) };

        let possible: BTreeSet<usize> = self.fault.layers_in(model).into_iter().collect();
        let layers = self.layers.clone().map(|layers| match layers {
            Layers::All => possible.clone(),
            Layers::These(layers) => layers,
        });
        let injection = Injection { fault: self.fault, setting, layers };
        if let Some(layers) = &injection.layers {
            let possible: Vec<usize> = possible.into_iter().chain(self.fault.final_norm(model)).collect();
            let count = model.text.layers.len().max(possible.last().map_or(0, |last| last + 1));
            ensure!(!possible.is_empty(), "--fault {id} is not in any one layer; leave out the @LAYERS");
            ensure!(
                possible.iter().any(|layer| layers.contains(layer)) && layers.iter().all(|&layer| layer < count),
                "--fault {id} can be in layers {} of this model",
                ranges(&possible)
            );
        }
        Ok(injection)
    }
}

fn split(text: &str, mark: char) -> (&str, Option<&str>) {
    text.split_once(mark).map_or((text, None), |(head, tail)| (head, Some(tail)))
}

fn choose(name: &str, names: &[&'static str], refusal: &str) -> Result<&'static str, String> {
    let choices = if names.is_empty() { String::new() } else { format!("; use {}", names.join(", ")) };
    names.iter().copied().find(|known| *known == name).ok_or(format!("{refusal} `{name}`{choices}"))
}

fn parse_value(fault: &Fault, text: &str) -> Result<Setting, String> {
    let number = match fault.values {
        Values::None => return Err(format!("{} takes no value", fault.id)),
        Values::Names(names) => {
            let name = text.replace("gelu_pytorch_tanh", "gelu_tanh").replace('-', "_");
            return Ok(Setting {
                name: choose(&name, names, &format!("{} has no value", fault.id))?,
                ..Setting::default()
            });
        }
        Values::Scale(_) => {
            text.parse().ok().filter(|number: &f64| number.is_normal() && *number > 0.0).ok_or("a positive number")
        }
        Values::Rows(_) | Values::Chunk => {
            text.parse().ok().filter(|&rows: &u32| rows > 0).map(f64::from).ok_or("a row count")
        }
        Values::Offset(_) => text.parse::<i32>().map(f64::from).map_err(|_| "a whole number"),
    };
    Ok(Setting { number: number.map_err(|kind| format!("{} wants {kind}", fault.id))?, ..Setting::default() })
}

fn parse_layers(text: &str) -> Result<Layers, String> {
    if text == "all" {
        return Ok(Layers::All);
    }
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (first.parse::<u16>().ok()?, last.parse::<u16>().ok()?);
        (first <= last).then_some(usize::from(first)..=usize::from(last))
    };
    let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
    Ok(Layers::These(ranges.ok_or("layers are written like @3,7-9 or @all")?.into_iter().flatten().collect()))
}
