//! Other spellings of tap names, and what llama.cpp and transformers call the same tensors.

use crate::{Part, Site, Tap, side};

/// What a name stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Slot {
    Tap(Tap),
    /// A tap that is saved as one of transformers' `hidden_states`, whose last is taken after the final norm.
    HiddenState(Tap),
    TopK(&'static str),
    /// Every deepstack set, one after another.
    Deepstack,
}

/// Leading words of a module's path that say nothing about which tensor it is.
const WRAPPERS: [&str; 4] = ["model", "language", "text", "llm"];

/// Letter case, separators and leading zeros don't matter: `Layer_07` is `layer.7.out`.
pub(crate) fn recognise(name: &str) -> Option<Slot> {
    let lower = name.to_ascii_lowercase();
    if let Some(top_k) = side::top_k_name(&lower) {
        return Some(Slot::TopK(top_k));
    }
    let words = words(&lower);
    let (decode, words) = words.strip_prefix(&["decode"]).map_or((false, &words[..]), |rest| (true, rest));
    let words = &words[words.iter().take_while(|word| WRAPPERS.contains(word)).count()..];
    let index = words.iter().find_map(|word| word.parse::<u16>().ok()).map_or(0, usize::from);
    let form: Vec<&str> = words.iter().map(|&word| if word.parse::<u16>().is_ok() { "#" } else { word }).collect();
    if form == ["deepstack"] && !decode {
        return Some(Slot::Deepstack);
    }
    let tap = site(&form.join(" "), index).filter(|site| !decode || site.is_per_token())?.tap(decode);
    Some(if form == ["hidden", "states", "#"] { Slot::HiddenState(tap) } else { Slot::Tap(tap) })
}

/// The files of `llama-debug --save-logits`, which are named after the model.
pub(crate) fn saved_by_llama_debug(file_name: &str) -> Option<Site> {
    match file_name.strip_prefix("llamacpp-")?.strip_suffix(".bin")? {
        model if model.ends_with("-tokens") => Some(Site::Ids),
        model if model.ends_with("-embeddings") => None,
        _ => Some(Site::Logits),
    }
}

/// Splits at separators, and between letters and digits.
fn words(name: &str) -> Vec<&str> {
    let mut words = Vec::new();
    for mut rest in name.split(['.', '_', '-', '/']) {
        while let Some(first) = rest.chars().next() {
            let end = rest.find(|c: char| c.is_ascii_digit() != first.is_ascii_digit()).unwrap_or(rest.len());
            words.push(&rest[..end]);
            rest = &rest[end..];
        }
    }
    words
}

fn site(form: &str, index: usize) -> Option<Site> {
    ours(form, index).or_else(|| llama_cpp(form, index)).or_else(|| transformers(form, index))
}

fn ours(form: &str, index: usize) -> Option<Site> {
    Some(match form {
        "ids" => Site::Ids,
        "pixels" => Site::Pixels,
        "vision embed" => Site::VisionEmbed,
        "vision layer # out" | "vision layer #" => Site::VisionLayer(index),
        "pooled" => Site::Pooled,
        "deepstack #" => Site::Deepstack(index),
        "embed" => Site::Embed,
        "positions" => Site::Positions,
        "layer # attn" => Site::Layer(index, Part::Attn),
        "layer # mlp" => Site::Layer(index, Part::Mlp),
        "layer # out" | "layer # output" | "layer #" => Site::Layer(index, Part::Out),
        "final norm" => Site::FinalNorm,
        "logits" => Site::Logits,
        "argmax" | "rows argmax" => Site::Argmax,
        _ => return None,
    })
}

fn llama_cpp(form: &str, index: usize) -> Option<Site> {
    Some(match form {
        "inp tokens" => Site::Ids,
        "pos embed" => Site::VisionEmbed,
        "layer out #" => Site::VisionLayer(index),
        "embd" | "inp embd" => Site::Embed,
        "inp pos" => Site::Positions,
        "attn out #" => Site::Layer(index, Part::Attn),
        "ffn out #" => Site::Layer(index, Part::Mlp),
        "l out #" => Site::Layer(index, Part::Out),
        "result norm" => Site::FinalNorm,
        "result output" => Site::Logits,
        _ => return None,
    })
}

fn transformers(form: &str, index: usize) -> Option<Site> {
    Some(match form {
        "input ids" => Site::Ids,
        "pixel values" => Site::Pixels,
        "vision model embeddings" | "vision tower embeddings" => Site::VisionEmbed,
        "visual blocks #" | "vision model encoder layers #" | "vision tower encoder layers #" => {
            Site::VisionLayer(index)
        }
        "image hidden states" | "image features" | "image embeds" | "connector" | "visual merger" => Site::Pooled,
        "deepstack visual embeds #" | "visual deepstack merger list #" => Site::Deepstack(index),
        "inputs embeds" | "embed tokens" => Site::Embed,
        "position ids" => Site::Positions,
        "hidden states #" => index.checked_sub(1).map_or(Site::Embed, |layer| Site::Layer(layer, Part::Out)),
        "layers # self attn" | "layers # linear attn" => Site::Layer(index, Part::Attn),
        "layers # mlp" => Site::Layer(index, Part::Mlp),
        "layers #" | "layers # out" | "layers # output" => Site::Layer(index, Part::Out),
        "norm" | "last hidden state" => Site::FinalNorm,
        "lm head" => Site::Logits,
        _ => return None,
    })
}
