//! JUnit XML: one test for each case.

use anstream::adapter::strip_str;
use maud::{PreEscaped, html};

use super::{cases, printable, terminal};
use crate::ci::{Case, CaseResult};

pub(super) fn render(cases: &[Case]) -> String {
    let is_skipped = |case: &Case| matches!(case.result, CaseResult::Unchecked(_));
    let with_code = |codes: &[u8]| cases.iter().filter(|case| codes.contains(&case.exit_code())).count();
    let (tests, failures, errors) = (cases.len(), with_code(&[1, 3]), with_code(&[2]));
    let skipped = cases.iter().filter(|case| is_skipped(case)).count();
    let seconds = |cases: &[Case]| format!("{:.3}", cases.iter().map(|case| case.time.as_secs_f64()).sum::<f64>());
    let time = seconds(cases);
    let document = html! {
        (PreEscaped("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"))
        testsuites tests=(tests) failures=(failures) errors=(errors) time=(time) {
            testsuite name="layerbisect" tests=(tests) failures=(failures) errors=(errors) skipped=(skipped) time=(time) {
                @for case in cases {
                    @let (kind, message) = (cases::result(case).0, legal(&cases::reason(case)));
                    "\n"
                    testcase classname="layerbisect" name=(legal(&case.name)) time=(seconds(std::slice::from_ref(case))) {
                        @match case.exit_code() {
                            0 if is_skipped(case) => skipped message=(message) {},
                            0 => system-out { (details(case)) },
                            2 => error type=(kind) message=(message) {},
                            _ => failure type=(kind) message=(message) { (details(case)) },
                        }
                    }
                }
            }
        }
        "\n"
    };
    document.into_string()
}

fn details(case: &Case) -> String {
    let table = strip_str(&case.report().map(terminal).unwrap_or_default()).to_string();
    table.lines().map(|line| legal(line) + "\n").collect()
}

/// XML has no way to write most control characters, nor these two.
fn legal(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
