//! One self-contained page. Words and the chart of taps are written here; scripts draw what has a value for each row.

mod chart;
mod data;
mod gains;
mod panels;
mod summary;
mod thumbnails;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};

use super::{cases, printable, sentences};
use crate::Report;
use crate::ci::Case;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str =
    concat!(include_str!("model.js"), include_str!("tracks.js"), include_str!("pictures.js"), include_str!("page.js"));
/// A suite's page draws this many cases, the failed ones first. The others keep their line in its table.
const DRAWN_CASES: usize = 12;

pub(super) fn render(report: &Report) -> String {
    let (word, rest) = sentences::verdict(report);
    page(&format!("{word}{rest}"), &article(report, 1))
}

pub(super) fn render_suite(cases: &[Case]) -> String {
    let mut drawn: Vec<_> = cases.iter().filter_map(|case| Some((case, case.report()?))).collect();
    drawn.sort_by_key(|(case, _)| case.exit_code() == 0);
    drawn.truncate(DRAWN_CASES);
    let body = html! {
        section {
            h1 { (cases::tally(cases)) }
            table.cases {
                @for case in cases {
                    @let (word, status) = cases::result(case);
                    tr {
                        td { (summary::badge(word, status)) }
                        th { (printable(&case.name)) }
                        td { (printable(&cases::reason(case))) }
                    }
                }
            }
        }
        @for (case, report) in &drawn {
            @let (word, status) = cases::result(case);
            details.case open[case.exit_code() != 0] {
                summary { (summary::badge(word, status)) " " (printable(&case.name)) }
                (article(report, drawn.len()))
            }
        }
    };
    page(&cases::tally(cases), &body)
}

/// One report. It shares the page's size with `reports` in all.
fn article(report: &Report, reports: usize) -> Markup {
    // Without `<`, nothing in a token or a name can end the element or open a comment.
    let data = data::of(report, reports).to_string().replace('<', "\\u003c");
    html! {
        article {
            (summary::opening(report))
            (panels::taps(report))
            (panels::experts(report))
            (panels::rows(report))
            (panels::pictures(report))
            (summary::closing(report))
            script type="application/json" { (PreEscaped(data)) }
        }
    }
}

fn page(title: &str, body: &Markup) -> String {
    let script_hash = BASE64_STANDARD.encode(Sha256::digest(SCRIPT));
    let policy =
        format!("default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{script_hash}'");
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(policy);
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) " · layerbisect" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                main { (body) }
                footer { "layerbisect " (env!("CARGO_PKG_VERSION")) }
                div #tip hidden {}
                script { (PreEscaped(SCRIPT)) }
            }
        }
    };
    page.into_string()
}
