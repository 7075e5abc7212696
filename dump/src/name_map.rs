//! `--map`: the user's own rules for which name is which tap.

use std::path::Path;

use regex_lite::Regex;

use crate::error::{Error, InFile, Result};
use crate::import::names::{self, Slot};
use crate::tensor::Bytes;
use crate::{Dtype, Tap, text};

const EXAMPLE: &str = "l_out-{N}.bin=layer.{N}.out:f32";
const LARGEST_FILE: usize = 1 << 20;
/// The ways to write a tap's number, and what each adds to the number in the name.
const NUMBERS: [(&str, i64); 3] = [("{N}", 0), ("{N-1}", -1), ("{N+1}", 1)];

/// Rules of the form `NAME=TAP[:TYPE]`, tried in order and before the built-in names.
#[derive(Debug, Clone, Default)]
pub struct NameMap {
    rules: Vec<Rule>,
    spares_taps: bool,
}

#[derive(Debug, Clone)]
struct Rule {
    name: Regex,
    tap: String,
    dtype: Option<Dtype>,
}

impl NameMap {
    /// Each argument is a rule, or a file with a rule on each line and `#` before comments.
    pub fn from_arguments(arguments: &[String]) -> Result<Self> {
        let mut rules = Vec::new();
        for argument in arguments {
            if Path::new(argument).exists() {
                rules.extend(rules_in(&Bytes::map(Path::new(argument))?).in_file(argument)?);
            } else if argument.contains('=') {
                rules.push(Rule::parse(argument).in_file("--map")?);
            } else {
                return Err(Error::new("--map", format!("`{argument}` is neither a file nor a rule like '{EXAMPLE}'")));
            }
        }
        Ok(Self { rules, spares_taps: false })
    }

    /// The same rules, but leaving alone the names that are taps already. A rule that renumbers the port's layers
    /// must not renumber the reference's too.
    pub fn sparing_taps(&self) -> Self {
        Self { spares_taps: true, ..self.clone() }
    }

    /// What a file or entry holds, and the type that a rule gives it. A rule may match with or without the suffix.
    pub(crate) fn resolve(&self, name: &str, stem: &str) -> Option<(Slot, Option<Dtype>)> {
        let rules = self.rules.iter().filter(|_| !(self.spares_taps && stem.parse::<Tap>().is_ok()));
        let matched = rules.flat_map(|rule| [name, stem].map(|name| (rule, rule.name.captures(name))));
        match matched.filter_map(|(rule, found)| Some((rule, found?))).next() {
            Some((rule, found)) => {
                let number = found.get(1).map_or(Some(0), |number| number.as_str().parse::<u16>().ok())?;
                let slot = match (rule.slot(number)?, names::recognise(stem)) {
                    (Slot::Tap(tap), Some(Slot::HiddenState(_))) => Slot::HiddenState(tap),
                    (slot, _) => slot,
                };
                Some((slot, rule.dtype))
            }
            None => Some((names::recognise(stem)?, None)),
        }
    }
}

fn rules_in(bytes: &[u8]) -> std::result::Result<Vec<Rule>, String> {
    if bytes.len() > LARGEST_FILE {
        return Err(format!("is over 1 MB, so it is not a file of rules like {EXAMPLE}"));
    }
    let text = text::decode(bytes).replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim()).zip(1..);
    let rules = lines.filter(|(line, _)| !line.is_empty());
    rules.map(|(line, number)| Rule::parse(line).map_err(|problem| format!("line {number}: {problem}"))).collect()
}

impl Rule {
    fn parse(rule: &str) -> std::result::Result<Self, String> {
        let rule = rule.trim_matches(['\'', '"']).replace("{n", "{N").replace("{K", "{N");
        let (name, target) = rule.rsplit_once('=').ok_or_else(|| format!("`{rule}` is not a rule like {EXAMPLE}"))?;
        let (tap, dtype) = target.split_once(':').map_or((target, None), |(tap, dtype)| (tap, Some(dtype.trim())));
        let dtype = dtype.map(|name| {
            Dtype::from_suffix(&name.to_lowercase())
                .ok_or_else(|| format!("`{name}` is not one of f32, f16, bf16, f64, i32 and i64"))
        });
        let pattern = regex_lite::escape(name.trim()).replacen(r"\{N\}", "([0-9]+)", 1).replace(r"\*", ".*?");
        let name_regex = Regex::new(&format!("(?i)^{pattern}$")).map_err(|_| "the name is too long".to_owned())?;
        let parsed = Self { name: name_regex, tap: tap.trim().to_owned(), dtype: dtype.transpose()? };
        if parsed.slot(1).is_none() {
            return Err(format!("`{}` is not a tap; a rule looks like {EXAMPLE}", parsed.tap));
        }
        if name.matches("{N}").count() != usize::from(tap.contains("{N")) {
            return Err(format!("in `{rule}`, {{N}} must stand once on each side, or on neither"));
        }
        Ok(parsed)
    }

    /// None for a number that the rule takes below 0.
    fn slot(&self, number: u16) -> Option<Slot> {
        let Some((written, shift)) = NUMBERS.into_iter().find(|(written, _)| self.tap.contains(written)) else {
            return names::recognise(&self.tap);
        };
        names::recognise(&self.tap.replace(written, &u16::try_from(i64::from(number) + shift).ok()?.to_string()))
    }
}
