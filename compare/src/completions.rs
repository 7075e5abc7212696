//! `--completions`, for `compare` and `probe`.

use clap::builder::PossibleValue;
use clap::{Command, ValueEnum};
use clap_complete::Shell;
use serde_json::{Map, Value};

/// The value of `--completions`.
#[derive(Debug, Clone, Copy)]
pub struct Completions(Form);

#[derive(Debug, Clone, Copy)]
enum Form {
    Script(Shell),
    /// Each flag, and whether it takes a value. The `layerbisect` command makes its own scripts from this.
    Json,
}

impl Completions {
    /// What the flag prints for `command`.
    pub fn text(self, mut command: Command) -> String {
        command.build();
        let Form::Script(shell) = self.0 else { return flags(&command).to_string() };
        let (name, mut script) = (command.get_name().to_owned(), Vec::new());
        clap_complete::generate(shell, &mut command, name, &mut script);
        String::from_utf8_lossy(&script).into_owned()
    }
}

fn flags(command: &Command) -> Value {
    let mut flags = Map::new();
    for argument in command.get_arguments().filter(|argument| !argument.is_hide_set()) {
        if let Some(name) = argument.get_long() {
            flags.insert(format!("--{name}"), argument.get_action().takes_values().into());
        }
    }
    flags.into()
}

impl ValueEnum for Completions {
    fn value_variants<'a>() -> &'a [Self] {
        &[
            Self(Form::Script(Shell::Bash)),
            Self(Form::Script(Shell::Elvish)),
            Self(Form::Script(Shell::Fish)),
            Self(Form::Script(Shell::PowerShell)),
            Self(Form::Script(Shell::Zsh)),
            Self(Form::Json),
        ]
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        match self.0 {
            Form::Script(shell) => shell.to_possible_value(),
            Form::Json => Some(PossibleValue::new("json").hide(true)),
        }
    }
}
