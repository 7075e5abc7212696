//! Advice as data, and the one place where it is put into words.

use std::ffi::OsStr;
use std::fmt;
use std::path::PathBuf;

use layerbisect_dump::{Part, Precision, Site, Tap};

use crate::Pattern;
use crate::words::tap_list;

/// One thing to do next. `Display` gives it as a sentence or two.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Advice {
    /// Every error would be rounding at this coarser precision.
    #[non_exhaustive]
    Quantised { precision: Precision },
    /// Look where an error at this tap, in these rows, usually comes from.
    #[non_exhaustive]
    Check { tap: Tap, pattern: Option<Pattern>, first_row: Option<usize>, is_non_finite: bool, unless_quantised: bool },
    /// These taps lie between the last good one and the first wrong one.
    #[non_exhaustive]
    DumpLayers { taps: Vec<Tap> },
    /// The layer's `attn` and `mlp` would say which block is wrong.
    #[non_exhaustive]
    DumpBlocks { layer: usize },
    /// Run `probe --explain` on the same dumps, with these flags and their values.
    #[non_exhaustive]
    Explain { reference: PathBuf, ours: PathBuf, flags: Vec<(&'static str, String)> },
    /// The port's dump was taken wrongly.
    #[non_exhaustive]
    FixCapture { fix: String },
    /// No tap of the layers stage is in both dumps.
    DumpAnyLayer,
    /// The pixels differ by rounding, which blurs the later stages.
    #[non_exhaustive]
    BypassPixels { ours: PathBuf },
    /// Choices differ, and nothing says how close they were.
    DumpFloatsOrMargins,
    /// Some rows of this tap are all zeros.
    #[non_exhaustive]
    WriteRows { tap: Tap },
    /// Ranks that should agree on this tap don't.
    #[non_exhaustive]
    CheckRanks { tap: Tap },
    /// The port's `decode.ids` are not the tokens that its own `argmax` chose.
    DumpFedTokens,
    /// Only next tokens were compared, and too few of them for a pass.
    DumpMoreChoices,
    /// The port passed, but its tokens part from the reference's before any decode step.
    #[non_exhaustive]
    FeedSameTokens { ours: PathBuf },
    /// The precision was assumed, and the port looks like f32.
    StateF32,
    /// Only choices were compared past the inputs.
    DumpMoreThanArgmax,
    /// Nothing after the last layer was compared.
    DumpHead,
    /// The port passed at a precision that can hide small bugs.
    LookUnderQuantisation,
    /// The port passed, and other inputs would test more.
    #[non_exhaustive]
    TestMore { has_decoded: bool },
}

impl Advice {
    /// The notice of a report whose precision nobody has stated.
    #[doc(hidden)]
    pub const BF16_IS_ASSUMED: &str =
        "The port's precision is not stated, so bf16 rounding is allowed; --precision sets it.";

    /// Several pieces of advice as one text, as in [`Report::next`](crate::Report::next).
    pub fn paragraph<'a>(advice: impl IntoIterator<Item = &'a Advice>) -> String {
        advice.into_iter().map(Advice::to_string).collect::<Vec<_>>().join(" ")
    }
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Quantised { precision } => write!(
                f,
                "This error looks like quantisation: if the port's weights are quantised, pass --precision {precision}."
            ),
            Self::Check { tap, pattern, first_row, is_non_finite, unless_quantised } => {
                let check = if *unless_quantised { "If not, check" } else { "Check" };
                write!(f, "{check} {}.", suspects(*tap, *pattern, *first_row, *is_non_finite))
            }
            Self::DumpLayers { taps } => write!(f, "Dump {} to find the layer.", tap_list(taps.iter().copied())),
            Self::DumpBlocks { layer } => {
                write!(f, "Dump layer.{layer}.attn and layer.{layer}.mlp on both sides to find the block.")
            }
            Self::Explain { reference, ours, flags } => {
                let flags: String =
                    flags.iter().map(|(flag, value)| format!(" {flag} {}", shell_word(value))).collect();
                write!(f, "`probe --explain {} {}{flags}` names the cause.", shell_word(reference), shell_word(ours))
            }
            Self::FixCapture { fix } => f.write_str(fix),
            Self::DumpAnyLayer => f.write_str(
                "No tap of the layers stage is in both dumps. Dump layer.N.out from the port, or at least argmax.",
            ),
            Self::BypassPixels { ours } => write!(
                f,
                "To test the later stages apart from the pixels, feed the port the reference's pixels, or run \
                 `reference MODEL --inputs-from {}` and compare with that.",
                shell_word(ours)
            ),
            Self::DumpFloatsOrMargins => f.write_str(
                "Dump layer.N.out or final_norm on both sides, or make REF with `reference`, which keeps the margins.",
            ),
            Self::WriteRows { tap } => write!(
                f,
                "Check that the engine computes those rows of {tap}, and that they are copied after it has finished: \
                 in every chunk and decode step, and from the right buffer."
            ),
            Self::CheckRanks { tap } => write!(
                f,
                "Check the collectives that lead to {tap}, and that each rank has the same inputs and the same copy of \
                 every weight that is not split."
            ),
            Self::DumpFedTokens => f.write_str(
                "Decode greedily, and dump as decode.ids the token that each step is fed, not the one that it chooses. \
                 The first is the argmax of the prompt's last row.",
            ),
            Self::DumpMoreChoices => f.write_str(
                "Dump topk.ids and topk.logits, or argmax, for every row of a longer prompt. layer.N.out says more still.",
            ),
            Self::FeedSameTokens { ours } => write!(
                f,
                "The prompt is fine, but no decode step was compared. Run `reference MODEL --inputs-from {}`, which \
                 feeds the port's tokens, and compare with that.",
                shell_word(ours)
            ),
            Self::StateF32 => f.write_str(
                "The first layer is exact and later taps are not. If the port computes in f32, pass --precision f32.",
            ),
            Self::DumpMoreThanArgmax => f.write_str(
                "Only argmax was compared past the inputs, and small bugs leave it alone. Dump layer.N.out to be sure, \
                 or at least topk.ids and topk.logits.",
            ),
            Self::DumpHead => {
                f.write_str("What was dumped is fine. Add final_norm and argmax to cover the rest of the model.")
            }
            Self::LookUnderQuantisation => f.write_str(
                "Quantisation can hide small bugs. `probe --explain` looks under the noise, of which a reference made \
                 with `--weights` leaves little.",
            ),
            Self::TestMore { has_decoded: false } => f.write_str(
                "Nothing to fix here. Decode steps (--decode N), a longer prompt and other picture sizes test more.",
            ),
            Self::TestMore { has_decoded: true } => {
                f.write_str("Nothing to fix here. A longer prompt and other picture sizes test more.")
            }
        }
    }
}

fn shell_word(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    shlex::try_quote(&word).unwrap_or_else(|_| word.clone()).into_owned()
}

/// Where such an error usually comes from.
fn suspects(tap: Tap, pattern: Option<Pattern>, first_row: Option<usize>, is_non_finite: bool) -> &'static str {
    match (tap.site, pattern) {
        _ if is_non_finite => "for an overflow of half precision, a row that is masked whole, or memory never written",
        (Site::Ids, _) if tap.decode => "that the port decodes greedily, and its cache",
        (Site::Ids, _) => "the chat template, the start token and how pictures are expanded",
        (Site::Pixels, _) => "the channel order, normalisation, resize filter, orientation and patch order",
        (Site::VisionEmbed, _) => "the patch embedding and how the position table is resampled",
        (Site::VisionLayer(_), _) => "that tower layer's mask and activation, and any merger before it",
        (Site::Pooled | Site::Deepstack(_), _) => "the projector, and the tower if it was not dumped",
        (Site::Embed, Some(Pattern::ImageRows)) => "the image rows and where they are put",
        (Site::Embed, _) => "the embedding table, its scale, and that both sides load one checkpoint",
        (Site::Positions, Some(Pattern::DecodeOnly)) => {
            "that decoding goes on from the largest position, not the cache length"
        }
        (Site::Positions, Some(Pattern::ChunkBoundary)) => "that each chunk goes on from the last one's positions",
        (Site::Positions, _) => "how positions are laid out over a picture and resume after it",
        (_, Some(Pattern::DecodeOnly)) => "the cache and the positions of decode steps",
        (_, Some(Pattern::ChunkBoundary)) => "what one chunk hands to the next: keys, values, states and positions",
        (_, Some(Pattern::GrowsWithPosition)) => "the rope base, its scaling and the precision of its angles",
        (_, Some(Pattern::ImageRows)) => "what treats image rows apart: their values, position planes and deepstack",
        (_, Some(Pattern::AfterImage)) => "the positions that the engine uses after a picture",
        (_, Some(Pattern::FromRow)) => "the attention window, the mask and chunk boundaries",
        (Site::FinalNorm, _) => "the final norm, and any layers that were not dumped",
        (Site::Logits, _) => "the head, any temperature or penalty applied to it, and any layers that were not dumped",
        (Site::Argmax, _) => "the head, and any layers that were not dumped",
        (Site::Layer(_, Part::Experts), _) => "how that layer chooses its experts: their number, groups and bias",
        (Site::Layer(_, Part::Mlp), _) => "that layer's MLP and the norm before it",
        _ if first_row.is_some_and(|row| row > 0) => "what spares row 0: rope, the q/k norm, the score scale, the mask",
        _ => "that layer's weights, norms and activation",
    }
}
