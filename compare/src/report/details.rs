//! What `probe --explain` says beyond [`Explanation`], to which no field can be added since programs build it whole.

use layerbisect_dump::Tap;
use serde::{Serialize, Serializer};

use super::{Cause, Report, Served, Step};

#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Details {
    /// One for each of the explanation's causes.
    pub causes: Vec<CauseDetails>,
    pub step: StepDetails,
    pub steps: Steps,
    /// One for each `--hypothesis`.
    pub hypotheses: Vec<Tested>,
    pub server: Option<Served>,
}

/// How one of the user's own hypotheses fared.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct Tested {
    pub name: String,
    /// Whether it passed the proof, and so is among the causes.
    pub proved: bool,
    /// The share of the wrong steps' squared error that it takes away.
    pub explained: f64,
}

impl Tested {
    pub fn new(name: String, proved: bool, explained: f64) -> Self {
        Self { name, proved, explained }
    }

    pub(crate) fn sentence(&self) -> String {
        let outcome = if self.proved { "is proved" } else { "is not proved" };
        format!("{} {outcome}: it explains {} of the error.", self.name, crate::words::share(self.explained))
    }
}

#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct CauseDetails {
    /// The program and flags that make the same mistake when MODEL and INPUT are added.
    pub reproduce: Option<Vec<String>>,
    /// The module's path.
    pub site: Option<String>,
    pub source: Option<SourceLine>,
    /// Those at which the steps end that have it. Empty for a mistake in the ids or positions.
    pub taps: Vec<Tap>,
}

/// A line of the model's code.
#[derive(Debug, Clone, Default, Serialize)]
pub struct SourceLine {
    pub file: String,
    pub line: usize,
    pub text: String,
    /// A few lines with this one among them, each with its number.
    #[serde(skip)]
    pub around: Vec<(usize, String)>,
}

#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct StepDetails {
    /// The module that holds the error.
    pub site: Option<String>,
    /// The pattern of its channels, heads or experts, in words.
    pub shape: Option<String>,
    /// The factor that was fitted to each channel of that module, if the pattern is one of channels.
    #[serde(skip)]
    pub gains: Vec<f32>,
}

/// Steps, each named by the tap that it ends at.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Steps {
    pub replayed: Vec<Tap>,
    /// Those that have a cause, or whose own error is more than rounding.
    pub wrong: Vec<Tap>,
    /// Those whose healthy replay doesn't give the reference's output. Nothing is claimed about them.
    pub not_reproduced: Vec<Tap>,
    /// Whether `--time-limit` ended the search.
    pub out_of_time: bool,
    /// Those that it had not replayed by then.
    pub not_examined: Vec<Tap>,
}

impl Report {
    /// The explanation's causes with their details.
    pub(crate) fn causes(&self) -> impl Iterator<Item = (&Cause, CauseDetails)> {
        let details = self.details.causes.iter().cloned().chain(std::iter::repeat_with(CauseDetails::default));
        self.explanation.iter().flat_map(|explanation| explanation.all_causes()).zip(details)
    }
}

/// The keys of both, in one object.
#[derive(Serialize)]
struct Joined<A, B> {
    #[serde(flatten)]
    first: A,
    #[serde(flatten)]
    second: B,
}

#[derive(Serialize)]
struct Explained<'a> {
    cause: Option<Joined<&'a Cause, CauseDetails>>,
    causes: Vec<Joined<&'a Cause, CauseDetails>>,
    step: Option<Joined<&'a Step, &'a StepDetails>>,
    steps: &'a Steps,
    hypotheses: &'a [Tested],
    #[serde(skip_serializing_if = "Option::is_none")]
    server: &'a Option<Served>,
}

/// The fields that the derived code writes.
#[derive(Serialize)]
struct Own<'a>(#[serde(serialize_with = "Report::serialize")] &'a Report);

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Details { causes: details, step, steps, hypotheses, server } = &self.details;
        let joined = |(index, first)| Joined { first, second: details.get(index).cloned().unwrap_or_default() };
        let explained = self.explanation.as_ref().map(|explanation| Explained {
            cause: explanation.cause.iter().enumerate().map(joined).next(),
            causes: explanation.causes.iter().enumerate().map(joined).collect(),
            step: explanation.step.as_ref().map(|first| Joined { first, second: step }),
            steps,
            hypotheses,
            server,
        });
        Joined { first: Own(self), second: explained }.serialize(serializer)
    }
}
