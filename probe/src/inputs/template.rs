//! Renders a checkpoint's chat template with the settings and helpers that transformers gives Jinja.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Value, json};

use super::watchdog::within_limits;
use super::{Chat, Tokenizer};
use crate::checkpoint::Checkpoint;

/// Template instructions. A long conversation takes some tens of thousands.
const FUEL: u64 = 20_000_000;

pub struct Template {
    origin: String,
    source: Option<String>,
    special_tokens: BTreeMap<String, String>,
}

impl Template {
    /// `has_processor` says whether transformers asks a processor for the template, or a tokenizer.
    pub fn load(checkpoint: &Checkpoint, tokenizer: &Tokenizer, has_processor: bool) -> Result<Self> {
        let (origin, source) = match find(checkpoint, has_processor)? {
            Some((file, source)) => (checkpoint.describe(file), Some(without_generation_tags(&source))),
            None => (checkpoint.name.clone(), None),
        };
        Ok(Self { origin, source, special_tokens: tokenizer.special_tokens().clone() })
    }

    /// The conversation, followed by the generation prompt.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        let source =
            self.source.clone().with_context(|| format!("{} has no chat template; pass --raw", self.origin))?;
        let mut context = json!({"tools": chat.tools, "documents": null, "add_generation_prompt": true});
        for (name, token) in &self.special_tokens {
            context[name] = json!(token);
        }
        for (name, value) in chat.chat_template_kwargs.iter().flatten() {
            context[name] = value.clone();
        }
        context["messages"] = json!(chat.messages);
        // A template is a stranger's program, and fuel alone doesn't bound one that works on huge strings.
        let describe =
            |problem: &str| format!("{}: the chat template failed: {problem}; mend it or pass --raw", self.origin);
        within_limits(describe, move || {
            environment()?.render_str(&source, Serde(&context)).map_err(|error| match error.kind() {
                ErrorKind::OutOfFuel => anyhow!("it never ends"),
                _ => anyhow!("{error}"),
            })
        })
    }
}

fn find(checkpoint: &Checkpoint, has_processor: bool) -> Result<Option<(&'static str, String)>> {
    let of_processor = ["processor_config.json", "chat_template.json"].into_iter().filter(|_| has_processor);
    for file in of_processor.chain(["chat_template.jinja", "tokenizer_config.json"]) {
        let source = match checkpoint.find(file)? {
            None => None,
            Some(bytes) if file.ends_with(".jinja") => Some(String::from_utf8_lossy(bytes).into_owned()),
            Some(_) => default_of(&checkpoint.settings(file)?.or("chat_template", Value::Null)?),
        };
        if let Some(source) = source {
            return Ok(Some((file, source.replace("\r\n", "\n"))));
        }
    }
    Ok(None)
}

/// A template is a string, or a list of named ones.
fn default_of(templates: &Value) -> Option<String> {
    let named = || templates.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    templates.as_str().or_else(named).map(str::to_owned)
}

/// `{% generation %}` only marks the assistant's text for training. A block that always runs trims alike.
fn without_generation_tags(source: &str) -> String {
    let plain = |piece: &str| match piece.split_once("%}") {
        Some((tag, rest)) => match tag.trim_matches(['-', '+', ' ']) {
            "generation" => format!("{}%}}{rest}", tag.replace("generation", "if true")),
            "endgeneration" => format!("{}%}}{rest}", tag.replace("endgeneration", "endif")),
            _ => piece.to_owned(),
        },
        None => piece.to_owned(),
    };
    source.split("{%").map(plain).collect::<Vec<_>>().join("{%")
}

fn environment() -> Result<Environment<'static>> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", to_json);
    environment.add_function("raise_exception", |message: String| Err::<String, _>(failure(message)));
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    Ok(environment)
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML, which would change the tokens.
fn to_json(value: &minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut value = serde_json::to_value(value).map_err(failure)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        value.sort_all_objects();
    }
    let mut json = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(indent) => {
            let indent = " ".repeat(indent.min(64));
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(indent.as_bytes())))
        }
        None => {
            let separators = options.get::<Option<Vec<String>>>("separators")?.and_then(|pair| pair.try_into().ok());
            let separators = Separators(separators.unwrap_or([", ".into(), ": ".into()]));
            value.serialize(&mut Serializer::with_formatter(&mut json, separators))
        }
    };
    written.map_err(failure)?;
    let json = String::from_utf8_lossy(&json);
    if options.get::<Option<bool>>("ensure_ascii")? != Some(true) {
        return Ok(json.into_owned());
    }
    let escape = |unit: u16| if unit < 128 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(json.encode_utf16().map(escape).collect())
}

/// What stands between items, and between a key and its value.
struct Separators([String; 2]);

impl Formatter for Separators {
    fn begin_array_value<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        writer.write_all(if first { b"" } else { self.0[0].as_bytes() })
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, writer: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, writer: &mut W) -> io::Result<()> {
        writer.write_all(self.0[1].as_bytes())
    }
}
