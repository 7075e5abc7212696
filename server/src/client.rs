//! HTTP to one server: a bounded number of requests, each with a timeout, and never to another address.

use std::io::Read;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use url::Url;

/// The first of these that is set holds the key.
pub const KEY_VARIABLES: [&str; 2] = ["LAYERBISECT_API_KEY", "OPENAI_API_KEY"];

/// A hunt that bisects with the most repeats needs about half of this.
const MOST_REQUESTS: usize = 300;
const LARGEST_ANSWER: u64 = 64 << 20;

/// After a rate limit, a request is sent again this often, and never later than that.
const RETRIES: usize = 3;
const LONGEST_WAIT: u64 = 10;

/// How much of a server's own message an error repeats.
const QUOTED_CHARACTERS: usize = 300;

pub struct Client {
    agent: ureq::Agent,
    /// Without `/v1` and without a slash at its end.
    root: String,
    key: Option<String>,
    timeout: Duration,
    sent: AtomicUsize,
}

/// An answer with a status that is no success.
#[derive(Debug, thiserror::Error)]
#[error("{url} answered HTTP {status}: {message}{}", advice(*.status))]
pub(crate) struct Refusal {
    url: String,
    status: u16,
    message: String,
}

fn advice(status: u16) -> &'static str {
    match status {
        300..=399 => "; redirects are not followed, so give --server the final URL",
        401 | 403 => "; put the server's key in LAYERBISECT_API_KEY or OPENAI_API_KEY",
        404 => "; check --server and --served-name",
        429 => "; that is a rate limit, and waiting did not end it, so raise it or try again later",
        500.. => "; see the server's log",
        _ => "",
    }
}

impl Refusal {
    /// Whether a request of another form may be taken.
    pub fn is_of_form(&self) -> bool {
        matches!(self.status, 400 | 404 | 405 | 422 | 501)
    }

    pub fn is_of_length(&self) -> bool {
        matches!(self.status, 400 | 413) && ["context", "max_model_len"].iter().any(|word| self.message.contains(word))
    }
}

impl Client {
    pub fn new(url: &str, timeout: Duration) -> Result<Self> {
        // The URL is not repeated here, since it may hold a secret.
        let wanted = "--server wants a URL such as http://localhost:8080";
        let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).context(wanted)?;
        ensure!(
            url.username().is_empty() && url.password().is_none() && url.query().is_none() && url.fragment().is_none(),
            "{wanted}, with no user, password or query; a key goes in {}",
            KEY_VARIABLES[0]
        );
        let path =
            ["/", "/completions", "/chat", "/v1"].iter().fold(url.path(), |path, end| path.trim_end_matches(end));
        let root = url.origin().ascii_serialization() + path;
        let agent = ureq::builder().timeout(timeout).redirects(0).try_proxy_from_env(false).max_idle_connections(0);
        Ok(Self { agent: agent.build(), root, key: key()?, timeout, sent: AtomicUsize::new(0) })
    }

    pub(crate) fn url(&self) -> &str {
        &self.root
    }

    /// So that a wrong URL or key costs no loading of a model.
    pub fn check_connection(&self) -> Result<()> {
        self.models().map(drop)
    }

    pub(crate) fn sent(&self) -> usize {
        self.sent.load(Ordering::Relaxed)
    }

    /// The answer to `/v1/models`, or null if the server has none.
    pub(crate) fn models(&self) -> Result<Value> {
        let has_none = |refusal: &Refusal| !matches!(refusal.status, 401 | 429);
        match self.text("/v1/models", None) {
            Err(error) if error.downcast_ref().is_some_and(has_none) => Ok(Value::Null),
            text => Ok(serde_json::from_str(&text?).unwrap_or_default()),
        }
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> Result<Value> {
        let text = self.text(path, Some(body))?;
        let not_json = |_| anyhow!("{}{path} answered something that is not JSON: {}", self.root, self.quoted(&text));
        let answer: Value = serde_json::from_str(&text).map_err(not_json)?;
        if !answer["error"].is_null() {
            bail!("{}{path} answered with an error: {}", self.root, self.quoted(&text));
        }
        Ok(answer)
    }

    fn text(&self, path: &str, body: Option<&Value>) -> Result<String> {
        let url = format!("{}{path}", self.root);
        let mut response = self.send(&url, body)?;
        for retry in 0..RETRIES {
            if response.status() != 429 {
                break;
            }
            let wait = response.header("Retry-After").and_then(|seconds| seconds.parse().ok()).unwrap_or(1 << retry);
            std::thread::sleep(Duration::from_secs(LONGEST_WAIT.min(wait)));
            response = self.send(&url, body)?;
        }
        let (status, mut bytes) = (response.status(), Vec::new());
        response.into_reader().take(LARGEST_ANSWER).read_to_end(&mut bytes).map_err(|error| self.lost(&url, &error))?;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        ensure!((200..300).contains(&status), Refusal { url, status, message: self.quoted(&text) });
        Ok(text)
    }

    fn send(&self, url: &str, body: Option<&Value>) -> Result<ureq::Response> {
        let is_allowed = self.sent.fetch_add(1, Ordering::Relaxed) < MOST_REQUESTS;
        ensure!(is_allowed, "{url}: the test did not end within its limit of {MOST_REQUESTS} requests");
        let mut request = self.agent.request(if body.is_some() { "POST" } else { "GET" }, url);
        if let Some(key) = &self.key {
            request = request.set("Authorization", &format!("Bearer {key}"));
        }
        let sent = match body {
            Some(body) => request.set("Content-Type", "application/json").send_string(&body.to_string()),
            None => request.call(),
        };
        match sent {
            Ok(response) | Err(ureq::Error::Status(_, response)) => Ok(response),
            Err(ureq::Error::Transport(error)) => Err(match error.kind() {
                ureq::ErrorKind::Dns | ureq::ErrorKind::ConnectionFailed => {
                    anyhow!("cannot connect to {}; check that the server is running", self.quoted(&error.to_string()))
                }
                _ => self.lost(url, &error),
            }),
        }
    }

    fn lost(&self, url: &str, error: &dyn std::error::Error) -> anyhow::Error {
        let reason = self.quoted(error.to_string().trim_start_matches(&format!("{url}: ")));
        match reason.contains("timed out") {
            true => anyhow!("{url} gave no answer in {} s; raise --timeout", self.timeout.as_secs_f64()),
            false => anyhow!("{url} dropped the connection ({reason}); see in its log whether it has crashed"),
        }
    }

    /// A server's text on one short line. It may repeat the key, as some do when they refuse it.
    pub(crate) fn quoted(&self, text: &str) -> String {
        let json: Value = serde_json::from_str(text).unwrap_or_default();
        let message = [&json["error"]["message"], &json["message"]].into_iter().find_map(Value::as_str).unwrap_or(text);
        let message = self.key.as_ref().map_or(message.into(), |key| message.replace(key, "[the key]"));
        let line = message.split_whitespace().collect::<Vec<_>>().join(" ");
        line.chars()
            .take(QUOTED_CHARACTERS)
            .map(|letter| if letter.is_control() { '\u{fffd}' } else { letter })
            .collect()
    }
}

fn key() -> Result<Option<String>> {
    let of_variable = |name| Some((name, std::env::var(name).ok().filter(|key| !key.trim().is_empty())?));
    let Some((name, key)) = KEY_VARIABLES.into_iter().find_map(of_variable) else { return Ok(None) };
    let is_plain = key.trim().bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_plain, "{name} holds a character that no key has; set it again");
    Ok(Some(key.trim().into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_path_loses_the_ending_of_an_endpoint() {
        let root = |url: &str| Client::new(url, Duration::from_secs(1)).unwrap().root;
        assert_eq!(root("http://localhost:8080/llm/v1/chat/completions/"), "http://localhost:8080/llm");
        assert_eq!(["http://chat", "http://v1/v1"].map(root), ["http://chat", "http://v1"]);
    }
}
