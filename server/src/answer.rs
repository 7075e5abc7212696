//! Reads the log-probabilities of an answer, in the forms that OpenAI, llama-server and vLLM give them.

use std::collections::HashMap;

use layerbisect_dump::TOP_K;
use serde::Deserialize;
use serde_json::Value;

use crate::reference::Model;

/// Servers write this or less for a probability of zero.
const IMPOSSIBLE: f64 = -9999.0;

/// A row's best tokens with their log-probabilities, best first.
pub(crate) type Row = Vec<(i64, f32)>;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Answer {
    /// Those that were generated, up to the first that can't be fed to the reference.
    pub tokens: Vec<i64>,
    /// The row from which each of them was chosen.
    pub rows: Vec<Row>,
    /// The prompt's rows but its last, or none.
    pub prompt_rows: Vec<Row>,
    pub prompt_ids: Option<Vec<i64>>,
    pub prompt_tokens: Option<usize>,
}

/// Finds the id of a token that a server gives as text.
pub(crate) struct Vocabulary<'a> {
    model: &'a Model,
    /// `None` for a text that several ids have.
    ids: HashMap<&'a str, Option<i64>>,
}

impl<'a> Vocabulary<'a> {
    pub fn new(model: &'a Model) -> Self {
        let mut ids = HashMap::new();
        for (id, text) in (0..).zip(&model.tokens) {
            ids.entry(text.as_str()).and_modify(|known| *known = None).or_insert(Some(id));
        }
        Self { model, ids }
    }

    fn of_text(&self, text: &str) -> Option<i64> {
        match text.strip_prefix("token_id:") {
            Some(id) => self.checked(id.parse().ok()?),
            None => self.ids.get(text).copied().flatten(),
        }
    }

    fn of_entry(&self, entry: &Value) -> Option<i64> {
        entry["id"].as_i64().map_or_else(|| self.of_text(entry["token"].as_str()?), |id| self.checked(id))
    }

    fn checked(&self, id: i64) -> Option<i64> {
        usize::try_from(id).is_ok_and(|index| index < self.model.tokens.len()).then_some(id)
    }
}

impl Answer {
    /// `None` if it has no log-probabilities of the best tokens.
    pub fn parse(body: &Value, vocabulary: &Vocabulary) -> Option<Self> {
        let choice = &body["choices"][0];
        let either = |key: &str| if choice[key].is_null() { &body[key] } else { &choice[key] };
        let count = |key: &str| usize::deserialize(&body["usage"][key]).ok();
        let generated = match choice["logprobs"]["content"].as_array() {
            Some(entries) => of_entries(entries, count("completion_tokens"), vocabulary)?,
            None => of_lists(&choice["logprobs"], vocabulary)?,
        };
        let mut answer = Self {
            prompt_rows: list(either("prompt_logprobs")).skip(1).map(|row| of_prompt_row(row, vocabulary)).collect(),
            prompt_ids: Vec::deserialize(either("prompt_token_ids")).ok(),
            prompt_tokens: count("prompt_tokens"),
            ..Self::default()
        };
        for (token, row) in generated {
            answer.rows.push(row);
            match token.filter(|token| !vocabulary.model.placeholders.contains(token)) {
                Some(token) => answer.tokens.push(token),
                None => break,
            }
        }
        Some(answer)
    }

    /// The tokens that the server fed itself to make its rows.
    pub fn fed(&self) -> &[i64] {
        &self.tokens[..self.rows.len().saturating_sub(1)]
    }

    pub fn has_rows(&self) -> bool {
        self.rows.iter().any(|row| row.len() > 1)
    }
}

type Generated = Vec<(Option<i64>, Row)>;

/// The form of chats, which llama-server uses for completions too.
fn of_entries(entries: &[Value], tokens: Option<usize>, vocabulary: &Vocabulary) -> Option<Generated> {
    entries.iter().any(|entry| list(&entry["top_logprobs"]).count() > 1).then_some(())?;
    // llama-server leaves out a token that ends within a character, and gives its bytes to the next entry.
    let lacks_some = tokens.is_some_and(|tokens| tokens > entries.len());
    let is_whole = |entry: &&Value| !lacks_some || list(&entry["bytes"]).all(|byte| byte.as_u64() < Some(128));
    let best = |entry: &Value| (vocabulary.of_entry(entry), logprob(&entry["logprob"]));
    let generated = |entry: &Value| (vocabulary.of_entry(entry), row(list(&entry["top_logprobs"]).map(best)));
    Some(entries.iter().take_while(is_whole).map(generated).collect())
}

/// The form of completions: a list of tokens, and a list of objects from tokens to numbers.
fn of_lists(logprobs: &Value, vocabulary: &Vocabulary) -> Option<Generated> {
    list(&logprobs["top_logprobs"]).any(|best| entries(best).count() > 1).then_some(())?;
    let generated = |(token, best): (&Value, &Value)| {
        let best = entries(best).map(|(text, value)| (vocabulary.of_text(text), logprob(value)));
        (token.as_str().and_then(|text| vocabulary.of_text(text)), row(best))
    };
    Some(list(&logprobs["tokens"]).zip(list(&logprobs["top_logprobs"])).map(generated).collect())
}

/// vLLM adds the prompt's own token however unlikely it is, and that is none of the best.
fn of_prompt_row(best: &Value, vocabulary: &Vocabulary) -> Row {
    let id = |text: &str| vocabulary.checked(text.parse().ok()?);
    row(entries(best).map(|(text, entry)| (id(text), logprob(&entry["logprob"]))))
}

/// A row ends before its first unknown token, so that no token which it lacks is likelier than one that it has.
fn row(tokens: impl Iterator<Item = (Option<i64>, f64)>) -> Row {
    let mut tokens: Vec<_> = tokens.filter(|&(_, logprob)| logprob.is_nan() || logprob > IMPOSSIBLE).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens.into_iter().map_while(|(id, logprob)| Some((id?, logprob as f32))).take(TOP_K).collect()
}

/// JSON has no NaN, and servers write null for it.
fn logprob(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

#[cfg(any(test, fuzzing))]
fn small_model() -> Model {
    let tokens = ["a", "b", "c", "\u{fffd}", "\u{fffd}", "<image>"].map(String::from).into();
    Model { context: None, window: None, has_template: true, has_tower: true, tokens, placeholders: vec![5] }
}

/// Reads any bytes as a server's answer, and as a failing request's file.
#[cfg(any(test, fuzzing))]
pub fn fuzz(bytes: &[u8]) {
    let (model, Ok(body)) = (small_model(), serde_json::from_slice(bytes)) else { return };
    _ = crate::request::Trial::parse(&body);
    let Some(answer) = Answer::parse(&body, &Vocabulary::new(&model)) else { return };
    assert!(answer.fed().iter().all(|id| (0..5).contains(id)));
    assert!(answer.rows.iter().chain(&answer.prompt_rows).flatten().all(|(id, _)| (0..6).contains(id)));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const SEEDS: [&[u8]; 2] = [
        include_bytes!("../../fuzz/seeds/server/answer/entries.json"),
        include_bytes!("../../fuzz/seeds/server/answer/lists.json"),
    ];

    fn parse(body: &Value) -> Option<Answer> {
        Answer::parse(body, &Vocabulary::new(&small_model()))
    }

    #[test]
    fn both_forms_give_the_same_rows() {
        let [entries, lists] = SEEDS.map(|seed| parse(&serde_json::from_slice(seed).unwrap()).unwrap());
        assert_eq!(entries.rows, [vec![(1, -0.5), (0, -1.5)], vec![(2, -0.25), (1, -2.0)]]);
        assert_eq!((entries.fed(), entries.prompt_tokens), (&[1][..], Some(2)));
        assert_eq!((&lists.rows, &lists.tokens), (&entries.rows, &entries.tokens));
        assert_eq!(lists.prompt_rows, [vec![(2, -1.0), (0, -3.0)]]);
    }

    #[test]
    fn nothing_is_read_past_a_token_that_is_not_known() {
        let best = json!({"a": -1, "b": -2, "\u{fffd}": -3, "c": -4});
        for unknown in ["\u{fffd}", "<image>", "token_id:6"] {
            let logprobs = json!({"tokens": ["a", unknown, "b"], "top_logprobs": [best, best, best]});
            let answer = parse(&json!({"choices": [{"logprobs": logprobs}]})).unwrap();
            assert_eq!((answer.fed(), &answer.rows), (&[0][..], &vec![vec![(0, -1.0), (1, -2.0)]; 2]));
        }
    }

    #[test]
    fn nothing_is_read_past_a_token_that_llama_server_left_out() {
        let mut body: Value = serde_json::from_slice(SEEDS[0]).unwrap();
        body["choices"][0]["logprobs"]["content"][1]["bytes"] = json!([195, 169]);
        assert_eq!(parse(&body).unwrap().rows.len(), 2);
        body["usage"]["completion_tokens"] = json!(3);
        assert_eq!(parse(&body).unwrap().rows.len(), 1);
    }

    #[test]
    fn the_chosen_tokens_alone_are_no_log_probabilities() {
        let logprobs = json!({"content": [{"token": "a", "logprob": -1, "top_logprobs": []}]});
        assert_eq!(parse(&json!({"choices": [{"logprobs": logprobs}]})), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_damaged_answer_gives_only_ids_of_the_model(
            seed in 0..SEEDS.len(),
            at in any::<prop::sample::Index>(),
            put in prop::sample::select(&["", "9", "-", "e99", "0000000000000000000", ".5", "x"][..]),
        ) {
            let mut bytes = SEEDS[seed].to_vec();
            let at = at.index(bytes.len());
            bytes.splice(at..at + usize::from(put.len() < 2), put.bytes());
            fuzz(&bytes);
        }
    }
}
