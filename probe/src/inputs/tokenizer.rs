//! A checkpoint's tokenizer, set up as transformers sets it up.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper};

use crate::checkpoint::{Checkpoint, Config};

/// Two million tokens or so. The tokenizer needs hundreds of bytes for each, long before the context length is checked.
const MAX_CHARACTERS: usize = 8_000_000;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// By role, such as `bos_token`.
    special_tokens: BTreeMap<String, String>,
}

impl Tokenizer {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self> {
        let damaged = |error| anyhow!("{} is damaged: {error}", checkpoint.describe("tokenizer.json"));
        let mut inner = tokenizers::Tokenizer::from_bytes(checkpoint.need("tokenizer.json")?).map_err(damaged)?;
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        let settings = checkpoint.settings("tokenizer_config.json")?;
        if let Some((normalizer, splitter)) = class_pipeline(&settings, &inner)? {
            inner.with_normalizer(serde_json::from_value::<Option<NormalizerWrapper>>(normalizer)?).map_err(damaged)?;
            inner.with_pre_tokenizer(Some(serde_json::from_value::<PreTokenizerWrapper>(splitter)?));
        }
        let mut added = settings.or("added_tokens_decoder", BTreeMap::<u32, AddedToken>::new())?;
        added.retain(|_, token| inner.token_to_id(&token.content).is_none());
        inner.add_tokens(added.into_values()).map_err(damaged)?;

        let sources = [
            checkpoint.settings("special_tokens_map.json")?,
            settings.section("extra_special_tokens"),
            settings.section("model_specific_special_tokens"),
            settings,
        ];
        let named = sources.iter().flat_map(Config::entries).filter(|(role, _)| role.ends_with("_token"));
        let special_tokens = named
            .filter_map(|(role, token)| Some((role.clone(), token.as_str().or(token["content"].as_str())?.to_owned())))
            .collect();
        Ok(Self { inner, special_tokens })
    }

    pub fn special_tokens(&self) -> &BTreeMap<String, String> {
        &self.special_tokens
    }

    pub fn special_or(&self, role: &str, default: &str) -> String {
        self.special_tokens.get(role).map_or(default, String::as_str).to_owned()
    }

    pub fn need_id(&self, token: &str) -> Result<i64> {
        let id = self.inner.token_to_id(token).map(i64::from);
        id.ok_or_else(|| anyhow!("the checkpoint's tokenizer.json has no token {token}, which its pictures need"))
    }

    pub fn bos(&self) -> Option<i64> {
        self.inner.token_to_id(self.special_tokens.get("bos_token")?).map(i64::from)
    }

    /// Whether the token is one that was added to the vocabulary, as a template's markers are.
    pub fn is_marker(&self, id: i64) -> bool {
        u32::try_from(id).is_ok_and(|id| self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&id))
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<i64>> {
        let length = text.chars().count();
        ensure!(
            length <= MAX_CHARACTERS,
            "the prompt has {length} characters, past the limit of {MAX_CHARACTERS}; shorten it"
        );
        let encoding =
            self.inner.encode_fast(text, add_special_tokens).map_err(|error| anyhow!("cannot tokenise: {error}"))?;
        Ok(encoding.get_ids().iter().map(|&id| id.into()).collect())
    }

    /// Special tokens are kept, and ids that the tokenizer doesn't know are left out.
    pub fn decode(&self, ids: &[i64]) -> String {
        let ids: Vec<u32> = ids.iter().filter_map(|&id| id.try_into().ok()).collect();
        self.inner.decode(&ids, false).unwrap_or_default()
    }
}

/// transformers' tokenizer classes take only the vocabulary from `tokenizer.json`, and bring their own normaliser and
/// splitter. SmolVLM's file splits off digits, for instance, and its class doesn't.
fn class_pipeline(settings: &Config, file: &tokenizers::Tokenizer) -> Result<Option<(Value, Value)>> {
    let prefix_space: Option<bool> = settings.get("add_prefix_space")?;
    let bytes = |use_regex: bool| {
        let prefix_space = prefix_space == Some(true);
        json!({"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": true, "use_regex": use_regex})
    };
    let qwen = |letters: &str| {
        let contractions = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        let words = format!(r"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}| ?[^\s{letters}\p{{N}}]+[\r\n]*");
        let pattern = json!({"Regex": format!(r"{contractions}|{words}|\s*[\r\n]+|\s+(?!\S)|\s+")});
        let split = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
        (json!({"type": "NFC"}), json!({"type": "Sequence", "pretokenizers": [split, bytes(false)]}))
    };
    Ok(match settings.or("tokenizer_class", String::new())?.trim_end_matches("Fast") {
        "GPT2Tokenizer" => Some((Value::Null, bytes(true))),
        "Qwen2Tokenizer" => Some(qwen(r"\p{L}")),
        "Qwen3_5Tokenizer" => Some(qwen(r"\p{L}\p{M}")),
        "LlamaTokenizer" if file.token_to_id("▁").is_some() => {
            let scheme = match (prefix_space, settings.or("legacy", false)?) {
                (Some(false), _) => "never",
                (_, true) => "always",
                (_, false) => "first",
            };
            Some((
                Value::Null,
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
            ))
        }
        _ => None,
    })
}
