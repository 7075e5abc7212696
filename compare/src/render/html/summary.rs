//! The parts of the page that are words.

use layerbisect_dump::Stage;
use maud::{Markup, html};

use super::gains;
use crate::render::{gate, printable, sentences};
use crate::words::{self, some_of, tap_list};
use crate::{Cause, CauseDetails, Report, Status};

/// A longer prompt is cut. Its tokens still show on hover.
const PROMPT_CHARS: usize = 4000;

pub(super) fn opening(report: &Report) -> Markup {
    let (word, rest) = sentences::verdict(report);
    let explanation = report.explanation.clone().unwrap_or_default();
    html! {
        header class={ "verdict " (report.verdict.status()) } data-exit=(report.exit_code()) {
            (subject(report))
            h1 { strong { (word) } (rest) }
            @if let Some(server) = &report.details.server {
                dl { @for (label, text) in server.lines() { (advice(label, &text)) } }
            }
            @for (one, details) in report.causes() { (cause(one, &details)) }
            (ruling(report))
            dl {
                @if let Some(step) = &explanation.step { (advice("Step", &step.summary)) }
                @if !report.details.step.gains.is_empty() { dt { "Gains" } dd { (gains::render(&report.details.step.gains)) } }
                @for one in &report.details.hypotheses { (fact("Your guess", &one.sentence())) }
                @if let Some(finding) = sentences::finding(report) { (seen(finding)) }
                @if let Some(blind) = sentences::blind_spot(report) { (fact("Blind spot", &blind)) }
                @if let Some(capture) = &report.capture { (fact("Capture", capture)) }
                (advice("Next", &report.next))
            }
            ol.stages {
                @for stage in Stage::ALL {
                    li {
                        b { (stage) } " "
                        @match sentences::stage(report, stage) {
                            Some((status, taps)) => { (badge(&status.to_string(), status)) small { (taps) } },
                            None => { span.badge { "unchecked" } small { "no tap could be compared" } },
                        }
                    }
                }
            }
        }
    }
}

fn subject(report: &Report) -> Markup {
    let [reference, ours] = report.subject.paths.each_ref().map(|path| printable(&path.display().to_string()));
    html! {
        p.subject {
            @match &report.details.server {
                Some(server) => { b { (printable(&server.url)) } },
                None => { b { (ours) } " against " b { (reference) } },
            }
            @if let Some(model) = &report.subject.model { " · " (printable(model)) }
            " · judged at " (report.precision)
        }
    }
}

fn cause(cause: &Cause, details: &CauseDetails) -> Markup {
    let source = details.source.as_ref();
    let sentence = sentences::cause(cause, details);
    // A mistake in the ids quotes the prompt, whose backticks are the user's.
    let may_quote = details.taps.is_empty();
    html! {
        dl.cause {
            dt { "Cause" }
            dd { b { @if may_quote { (printable(&sentence)) } @else { (with_code(&sentence)) } } }
            @if let Some(source) = source {
                dt { "Source" }
                dd {
                    (printable(&source.file)) ":" (source.line)
                    pre.source {
                        @for (line, text) in &source.around {
                            span.blamed[*line == source.line] data-line=(line) { (printable(text)) }
                        }
                    }
                }
            }
            (advice("Evidence", &cause.evidence))
            (advice("Fix", &cause.fix))
        }
    }
}

fn ruling(report: &Report) -> Markup {
    html! {
        @if let Some(ruled) = &report.gate {
            @let (word, rest) = gate::ruling(report, ruled);
            @let status = if ruled.passed { Status::Match } else { Status::Diverged };
            p class={ "gate " (status) } { strong { (word) } (rest) }
            @if let Some((rows, footnote)) = gate::lost_rows(report) { (flips(&rows)) p.caption { (footnote) } }
        }
    }
}

/// Only the first line is prose. The others are tokens, lined up.
fn seen(finding: &str) -> Markup {
    let lines: Vec<_> = finding.lines().map(printable).collect();
    html! {
        @if let [prose, tokens @ ..] = &lines[..] {
            dt { "Seen" }
            dd { (prose) @if !tokens.is_empty() { pre { (tokens.join("\n")) } } }
        }
    }
}

pub(super) fn closing(report: &Report) -> Markup {
    html! {
        section {
            h2 { "What was compared" }
            dl {
                (fact("Compared", &tap_list(report.taps.iter().map(|tap| tap.tap))))
                @if let Some(prompt) = &report.subject.prompt { dt { "Prompt" } dd.prompt { (prompt_text(prompt)) } }
                (fact("Unchecked", &tap_list(report.unchecked.iter().copied())))
                (fact("Not read", &some_of(&report.ignored)))
                @for notice in &report.notices { (advice("Note", notice)) }
            }
        }
    }
}

fn prompt_text(prompt: &str) -> String {
    let shown: String = prompt.chars().take(PROMPT_CHARS).collect();
    let text = shown.lines().map(printable).collect::<Vec<_>>().join("\n");
    match prompt.chars().count().saturating_sub(PROMPT_CHARS) {
        0 => text,
        cut => format!("{text}… ({} more)", words::count(cut, "character")),
    }
}

pub(super) fn badge(word: &str, status: Status) -> Markup {
    html! { span class={ "badge " (status) } { (word) } }
}

pub(super) fn flips(rows: &[[String; 6]]) -> Markup {
    html! {
        div.scroll { table.flips {
            tr { @for column in gate::FLIP_COLUMNS { th { (column) } } }
            @for row in rows { tr { @for cell in row { td { (printable(cell)) } } } }
        } }
    }
}

pub(super) fn fact(label: &str, text: &str) -> Markup {
    html! { @if !text.is_empty() { dt { (label) } dd { (printable(text)) } } }
}

/// A fact in our own words.
fn advice(label: &str, text: &str) -> Markup {
    html! { @if !text.is_empty() { dt { (label) } dd { (with_code(text)) } } }
}

/// Pairs of backticks mark commands and names.
fn with_code(text: &str) -> Markup {
    let text = printable(text);
    html! {
        @if text.matches('`').count() % 2 == 1 {
            (text)
        } @else {
            @for (index, part) in text.split('`').enumerate() {
                @if index % 2 == 1 { code { (part) } } @else { (part) }
            }
        }
    }
}
