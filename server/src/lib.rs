//! Looks for the request that makes an OpenAI-compatible server answer wrongly. `docs/servers.md` gives the method.
//!
//! The `client` sends a `request`, and its `answer` has the best tokens of some rows. The `judge` has a [`Reference`]
//! score the same tokens. The `hunt` chooses the requests, and narrows a failure down to its trigger.

mod answer;
mod client;
mod hunt;
mod judge;
mod noise;
mod reference;
mod request;

#[cfg(fuzzing)]
pub use answer::fuzz;
pub use client::{Client, KEY_VARIABLES};
pub use hunt::{Outcome, Plan, hunt};
pub use judge::looks_like;
pub use reference::{Model, Prompt, Reference, Run};
pub use request::Trial;
