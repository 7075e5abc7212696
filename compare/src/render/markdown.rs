//! GitHub's Markdown, for a job summary or a comment.

use layerbisect_dump::Stage;

use super::{cases, gate, printable, sentences};
use crate::ci::Case;
use crate::words::{self, some_of, tap_list};
use crate::{ByExpert, Report, Status};

/// A job summary may take 1 MB, so a suite gives the details of only this many cases.
const DETAILED_CASES: usize = 50;

pub(super) fn render(cases: &[Case]) -> String {
    let mut blocks = Vec::new();
    if let [case] = cases {
        blocks.push(format!("## layerbisect: {} {} {}", mark(case), code(&case.name), cases::result(case).0));
        blocks.extend(case.report().map_or_else(|| vec![plain(&cases::reason(case))], details));
    } else {
        blocks.push(format!("## layerbisect: {}", cases::tally(cases).trim_end_matches('.')));
        blocks.push(table(&["case", "result", "agreement", "why"], cases.iter().map(case_row)));
        let failed = cases.iter().filter(|case| case.exit_code() != 0);
        for (name, report) in failed.filter_map(|case| Some((&case.name, case.report()?))).take(DETAILED_CASES) {
            blocks.push(format!("### {}", code(name)));
            blocks.extend(details(report));
        }
    }
    blocks.join("\n\n") + "\n"
}

fn case_row(case: &Case) -> Vec<String> {
    let agreement =
        case.report().and_then(|report| report.argmax.as_ref()).map(|argmax| words::share(argmax.agreement));
    let result = format!("{} {}", mark(case), cases::result(case).0);
    vec![code(&case.name), result, agreement.unwrap_or_default(), plain(&cases::reason(case))]
}

fn mark(case: &Case) -> &'static str {
    match cases::result(case).1 {
        Status::Match | Status::Noise => "✅",
        Status::Unclear | Status::Mistapped => "⚠️",
        Status::Diverged => "❌",
    }
}

fn details(report: &Report) -> Vec<String> {
    let sentence = |(word, rest): (&str, String)| format!("**{word}**{}", plain(&rest));
    let mut blocks = Vec::from_iter(report.gate.as_ref().map(|ruled| sentence(gate::ruling(report, ruled))));
    if let Some((rows, footnote)) = gate::lost_rows(report) {
        let cells = |[row, after, reference, ours, margin, regret]: [String; 6]| {
            vec![row, code(&after), code(&reference), code(&ours), margin, plain(&regret)]
        };
        blocks.extend([table(&gate::FLIP_COLUMNS, rows.into_iter().map(cells)), plain(&footnote)]);
    }
    blocks.push(sentence(sentences::verdict(report)));
    let stages = Stage::ALL.map(|stage| match sentences::stage(report, stage) {
        Some((status, taps)) => vec![stage.to_string(), status.to_string(), plain(&taps)],
        None => vec![stage.to_string(), "unchecked".to_owned(), String::new()],
    });
    blocks.push(table(&["stage", "status", "taps"], stages.into_iter()));
    let facts = [
        ("Seen", sentences::finding(report).unwrap_or_default().to_owned()),
        ("Capture", report.capture.clone().unwrap_or_default()),
        ("Experts", report.experts.as_ref().map(ByExpert::sentence).unwrap_or_default()),
        ("argmax", report.argmax.as_ref().map(|argmax| sentences::agreement(report, argmax)).unwrap_or_default()),
        ("Unchecked", tap_list(report.unchecked.iter().copied())),
        ("Not read", some_of(&report.ignored)),
    ];
    let facts = facts.into_iter().chain(report.notices.iter().map(|notice| ("Note", notice.clone())));
    let items = facts
        .filter(|(_, text)| !text.is_empty())
        .map(|(label, text)| format!("- **{label}:** {}\n", text.lines().map(plain).collect::<Vec<_>>().join("<br>")));
    let next = report.next.split('`').zip([plain, code].into_iter().cycle()).map(|(part, write)| write(part));
    blocks.push(format!("{}- **Next:** {}", items.collect::<String>(), next.collect::<String>()));
    blocks
}

fn table(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let head = [header.join(" | "), vec!["---"; header.len()].join(" | ")];
    let lines = head.into_iter().chain(rows.map(|cells| cells.join(" | ")));
    lines.map(|line| format!("| {line} |")).collect::<Vec<_>>().join("\n")
}

/// A tag, since a span in backticks can't hold every text. GitHub makes no mention or link of what is in it.
fn code(text: &str) -> String {
    format!("<code>{}</code>", plain(text))
}

/// Text that stays text in a paragraph or a table's cell.
fn plain(text: &str) -> String {
    let escape = |c: char| match c {
        '&' => "&amp;".to_owned(),
        '<' => "&lt;".to_owned(),
        '>' => "&gt;".to_owned(),
        '|' => "&#124;".to_owned(),
        '\\' | '`' | '*' | '_' | '[' | ']' | '~' | '$' | '#' | '@' => format!("\\{c}"),
        _ => c.to_string(),
    };
    printable(text).chars().map(escape).collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}
