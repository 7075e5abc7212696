//! The hub's environment variables, read as `huggingface_hub` reads them.

use std::env;
use std::path::PathBuf;

/// ureq takes the first of these that is set, whatever the URL's scheme, and knows no `NO_PROXY`.
const PROXIES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub fn cache() -> PathBuf {
    path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home().join("hub"))
}

pub fn endpoint() -> String {
    first(&["HF_ENDPOINT"]).as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').to_owned()
}

pub fn is_offline() -> bool {
    is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
}

/// The token of the environment, or else the one that `hf auth login` saved.
pub fn token() -> Option<String> {
    let clean =
        |token: String| Some(token.replace(['\r', '\n'], "").trim().to_owned()).filter(|token| !token.is_empty());
    let saved = || std::fs::read_to_string(path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home().join("token"))).ok();
    if is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return None;
    }
    first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]).and_then(clean).or_else(|| clean(saved()?))
}

/// Lets `build` see only the proxy that Python would use for `url`, since hf-hub has no other way to be told.
pub fn with_proxy_for<T>(url: &str, build: impl FnOnce() -> T) -> T {
    let (before, proxy) = (PROXIES.map(env::var_os), proxy_for(url));
    let set = |name: &str, value: Option<&std::ffi::OsStr>| {
        // SAFETY: a model is fetched before it runs, when no other thread is at work.
        unsafe { value.map_or_else(|| env::remove_var(name), |value| env::set_var(name, value)) }
    };
    PROXIES.iter().for_each(|name| set(name, proxy.as_deref().map(AsRef::as_ref)));
    let built = build();
    PROXIES.iter().zip(&before).for_each(|(name, value)| set(name, value.as_deref()));
    built
}

fn proxy_for(url: &str) -> Option<String> {
    // The name in lower case wins, even if it is empty.
    let setting = |name: String| {
        env::var(&name).or_else(|_| env::var(name.to_uppercase())).ok().filter(|value| !value.is_empty())
    };
    let url = url.to_lowercase();
    let (scheme, rest) = url.split_once("://")?;
    let address = rest.split('/').next()?.rsplit('@').next()?;
    let host = address.rsplit_once(':').filter(|_| !address.ends_with(']')).map_or(address, |(host, _)| host);
    let is_exempt = |entry: &str| {
        let entry = entry.trim().to_lowercase();
        let entry = entry.strip_prefix(&format!("{scheme}://")).unwrap_or(&entry);
        let domain = format!(".{}", entry.trim_start_matches('.'));
        let covers = |name: &str| name == entry || name.ends_with(&domain);
        entry == "*" || !entry.is_empty() && [address, host, host.trim_matches(['[', ']'])].into_iter().any(covers)
    };
    if setting("no_proxy".into()).is_some_and(|list| list.split(',').any(is_exempt)) {
        return None;
    }
    setting(format!("{scheme}_proxy")).or_else(|| setting("all_proxy".into()))
}

fn home() -> PathBuf {
    let caches = || path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| expanded("~/.cache"));
    path(&["HF_HOME"]).unwrap_or_else(|| caches().join("huggingface"))
}

fn path(names: &[&str]) -> Option<PathBuf> {
    first(names).map(|path| expanded(&path))
}

/// Quotes, `.env` files and container settings all hand on `~` and `$NAME` as they are.
fn expanded(path: &str) -> PathBuf {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, |name| env::var(name).ok()).into_owned().into()
}

fn is_on(names: &[&str]) -> bool {
    first(names).is_some_and(|value| ["1", "true", "on", "yes"].contains(&&*value.to_lowercase()))
}

fn first(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}
