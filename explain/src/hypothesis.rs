//! What may be wrong with a port. A hypothesis declares its properties, so the search needs to know none by name.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use layerbisect_compare::SourceLine;
use layerbisect_dump::words::ranges;

/// A mistake that a port may have made, with its value and its layers still open.
#[derive(Debug, Clone, Default)]
pub struct Hypothesis {
    /// Its name to the backend. It is the same in every step, and no other hypothesis has it.
    pub key: String,
    pub parameter: Parameter,
    /// Ways to make the same mistake, the usual one first. Empty if there is only one.
    pub forms: Vec<String>,
    /// For one that acts in decode steps only: the key of the same mistake in all rows.
    pub unrestricted: Option<String>,
    pub traits: Traits,
    pub wording: Wording,
}

/// The value to fit.
#[derive(Debug, Clone, Default)]
pub enum Parameter {
    #[default]
    None,
    /// One of these names.
    Choice(Vec<String>),
    Scale(Scale),
    Rows(RowCount),
    Offset(Offset),
    /// More numbers than a search could try, which the backend fits itself.
    Fitted,
}

impl Parameter {
    pub(crate) fn is_whole_number(&self) -> bool {
        matches!(self, Self::Rows(_) | Self::Offset(_))
    }
}

/// A number that keeps its sign, searched on a logarithmic scale.
#[derive(Debug, Clone)]
pub struct Scale {
    /// The value at which the mistake does nothing, if there is one.
    pub healthy: Option<f64>,
    /// Values that ports really use.
    pub usual: Vec<f64>,
    pub range: [f64; 2],
}

impl Scale {
    /// The value around which it is searched.
    pub(crate) fn centre(&self) -> f64 {
        self.healthy.or(self.usual.first().copied()).unwrap_or(1.0)
    }
}

/// A number of rows, such as a window or a chunk size.
#[derive(Debug, Clone, Copy)]
pub struct RowCount {
    /// Whether the mistake happens again at each multiple of the number.
    pub is_period: bool,
    /// Whether the rows before that number stay right.
    pub spares_earlier_rows: bool,
}

/// A whole number of either sign, by which positions move.
#[derive(Debug, Clone, Copy)]
pub struct Offset {
    /// The first row that it moves.
    pub from_row: usize,
    pub largest: i64,
    /// One that a port is likely to have.
    pub likely: Option<i64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Traits {
    /// Its forms differ so much that the first look must try each. Otherwise they wait for the refinement.
    pub has_distinct_forms: bool,
    /// It changes decode steps only.
    pub spares_prompt: bool,
    /// It changes the shapes that later steps work on, so their replays need it too.
    pub reaches_later_steps: bool,
    /// It makes Inf of what would pass f16's limit if it were multiplied by the value, and is named from NaN and Inf alone.
    pub is_overflow: bool,
    /// The user proposed it, and is told how much it explains even if it is not named.
    pub is_users: bool,
    /// It is tried only once a step is known to be wrong, when no other hypothesis fits closely.
    pub is_rare: bool,
    /// Of hypotheses that compute the same function, the one with the lowest rank here is named.
    pub plainness: u8,
}

#[derive(Debug, Clone, Default)]
pub struct Wording {
    /// The cause's `id`.
    pub id: String,
    /// Completes "The port ...". `{value}` stands for the fitted value.
    pub what: String,
    /// What to change.
    pub fix: String,
    /// The program whose `--fault` makes the same mistake, if one does.
    pub program: Option<String>,
    /// The layers that `--fault` acts in when it names none. `None` if naming them changes what it does.
    pub default_layers: Option<BTreeSet<usize>>,
    /// The number that stands for the final norm among its layers.
    pub final_norm: Option<usize>,
    /// The path of the module that makes the mistake.
    pub site: Option<String>,
    pub source: Option<SourceLine>,
}

/// A hypothesis, and where in a step it can act.
#[derive(Debug, Clone)]
pub struct Scoped {
    pub hypothesis: Rc<Hypothesis>,
    /// `None` if it acts outside any layer.
    pub layers: Option<BTreeSet<usize>>,
}

/// One value and form of a hypothesis. `choice` and `form` count its names and forms.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub struct Setting {
    pub number: f64,
    pub choice: usize,
    pub form: usize,
}

/// A hypothesis with its value, form and layers settled, so that it can be replayed.
#[derive(Debug, Clone)]
pub struct Candidate {
    pub hypothesis: Rc<Hypothesis>,
    pub setting: Setting,
    pub layers: Option<BTreeSet<usize>>,
    /// Other mistakes that were found to compute the same function.
    pub synonyms: Vec<Candidate>,
}

impl Candidate {
    pub fn new(hypothesis: Rc<Hypothesis>, setting: Setting, layers: Option<BTreeSet<usize>>) -> Self {
        Self { hypothesis, setting, layers, synonyms: Vec::new() }
    }

    pub(crate) fn key(&self) -> &str {
        &self.hypothesis.key
    }

    pub(crate) fn parameter(&self) -> &Parameter {
        &self.hypothesis.parameter
    }

    pub(crate) fn has_value(&self) -> bool {
        !matches!(self.parameter(), Parameter::None)
    }

    /// Whether a better value may lie between those that were tried.
    pub(crate) fn has_number(&self) -> bool {
        matches!(self.parameter(), Parameter::Scale(_) | Parameter::Rows(_) | Parameter::Offset(_))
    }

    /// How many first rows it surely leaves as they are.
    pub(crate) fn spared_rows(&self) -> usize {
        match self.parameter() {
            Parameter::Rows(count) if count.spares_earlier_rows => self.setting.number as usize,
            _ => 0,
        }
    }

    pub(crate) fn at(&self, setting: Setting) -> Self {
        Self { setting, ..self.clone() }
    }

    pub(crate) fn at_number(&self, number: f64) -> Self {
        self.at(Setting { number, ..self.setting })
    }

    pub(crate) fn in_layers(&self, layers: Option<BTreeSet<usize>>) -> Self {
        Self { layers, ..self.clone() }
    }

    pub(crate) fn value(&self) -> Option<String> {
        match self.parameter() {
            Parameter::None => None,
            Parameter::Choice(names) => Some(names[self.setting.choice].clone()),
            _ => Some(self.setting.number.to_string()),
        }
    }
}

/// `KEY[:FORM][=VALUE][@LAYERS]`, as `--fault` takes it.
impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.key())?;
        if self.setting.form > 0 {
            write!(f, ":{}", self.hypothesis.forms[self.setting.form])?;
        }
        if let Some(value) = self.value() {
            write!(f, "={value}")?;
        }
        if let Some(layers) = &self.layers {
            write!(f, "@{}", ranges(&Vec::from_iter(layers.iter().copied())))?;
        }
        Ok(())
    }
}

/// Mistakes that are made together. The empty set is the healthy model.
#[derive(Debug, Clone, Default)]
pub struct Candidates(pub Vec<Candidate>);

impl Candidates {
    pub const HEALTHY: &Self = &Self(Vec::new());

    pub(crate) fn of(candidate: &Candidate) -> Self {
        Self(vec![candidate.clone()])
    }

    pub(crate) fn with(&self, candidate: &Candidate) -> Self {
        self.and(&Self::of(candidate))
    }

    pub(crate) fn and(&self, more: &Self) -> Self {
        Self([&self.0[..], &more.0].concat())
    }

    pub(crate) fn without(&self, index: usize) -> Self {
        Self([&self.0[..index], &self.0[index + 1..]].concat())
    }

    pub(crate) fn other_than(&self, candidate: &Candidate) -> Self {
        let text = candidate.to_string();
        Self(self.0.iter().filter(|other| other.to_string() != text).cloned().collect())
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.iter().any(|candidate| candidate.key() == key)
    }
}

impl fmt::Display for Candidates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|candidate| write!(f, "{candidate};"))
    }
}
