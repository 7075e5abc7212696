//! The report for a terminal.

use std::fmt::Display;

use anstyle::{AnsiColor, Style};
use comfy_table::{CellAlignment, Table, presets};
use layerbisect_dump::Stage;
use terminal_size::{Width, terminal_size_of};

use super::{printable, sentences};
use crate::words::{self, some_of, tap_list};
use crate::{Report, SourceLine, Status, TapReport};

/// Text is wrapped to the terminal, within these widths. A pipe gets the wider.
const WIDTHS: (usize, usize) = (60, 100);
const LABEL_WIDTH: usize = 11;
const STATUS_WIDTH: usize = 10;
/// A longer run of taps with one status is shown by its ends and its worst.
const LONGEST_RUN: usize = 8;

pub(super) fn render(report: &Report) -> String {
    let sections = [opening(report), stages(report), taps(report), experts(report), choices(report), closing(report)];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn opening(report: &Report) -> String {
    let (word, rest) = sentences::verdict(report);
    let mut out = format!("{}{rest}\n", paint(word, colour(report.verdict.status()).bold()));
    if let Some(server) = &report.details.server {
        out += "\n";
        out.extend(server.lines().iter().map(|(label, text)| labelled(label, text)));
    }
    if let Some(explanation) = &report.explanation {
        for (cause, details) in report.causes() {
            out += "\n";
            out += &labelled("Cause", &sentences::cause(cause, &details));
            if let Some(SourceLine { file, line, text, .. }) = &details.source {
                // Code stays on one line.
                out += &format!("{:LABEL_WIDTH$}  {}\n", "", printable(&format!("{file}:{line}   {}", text.trim())));
            }
            out += &labelled("Evidence", &cause.evidence);
            out += &labelled("Fix", &cause.fix);
        }
        out.extend(explanation.step.iter().map(|step| format!("\n{}", labelled("Step", &step.summary))));
        out.extend(
            report.details.hypotheses.iter().map(|one| format!("\n{}", labelled("Your guess", &one.sentence()))),
        );
    }
    if let Some(finding) = sentences::finding(report) {
        // Only the first line is prose. The others are tokens, lined up.
        let mut lines = finding.lines();
        out += "\n";
        out += &labelled("Seen", lines.next().unwrap_or_default());
        out.extend(lines.map(|line| format!("{:LABEL_WIDTH$}{}\n", "", printable(line))));
    }
    out.extend(sentences::blind_spot(report).map(|blind| format!("\n{}", labelled("Blind spot", &blind))));
    out.extend(report.capture.iter().map(|capture| format!("\n{}", labelled("Capture", capture))));
    out
}

fn stages(report: &Report) -> String {
    let line = |stage: Stage| match sentences::stage(report, stage) {
        Some((status, taps)) => {
            let status = paint(&format!("{status:STATUS_WIDTH$}"), colour(status));
            format!("{stage:LABEL_WIDTH$}{status}{}", wrapped(&taps, LABEL_WIDTH + STATUS_WIDTH))
        }
        None => format!("{stage:LABEL_WIDTH$}{}\n", paint("unchecked", Style::new().dimmed())),
    };
    Stage::ALL.map(line).concat()
}

fn taps(report: &Report) -> String {
    let floats = report.float_taps();
    if floats.is_empty() {
        return String::new();
    }
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["tap", "median", "max", "floor", "median / floor", ""]);
    let mut styles = vec![Style::new().dimmed()];
    for run in floats
        .chunk_by(|a, b| (a.status, a.tap.decode, a.tap.site.stage()) == (b.status, b.tap.decode, b.tap.site.stage()))
    {
        for (cells, style) in run_rows(report, run) {
            table.add_row(cells);
            styles.push(style);
        }
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if (1..=3).contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.lines().zip(styles).map(|(line, style)| paint(line.trim_end(), style) + "\n").collect()
}

fn run_rows(report: &Report, run: &[&TapReport]) -> Vec<(Vec<String>, Style)> {
    let worst = (0..run.len()).max_by(|&a, &b| run[a].max.total_cmp(&run[b].max));
    let is_shown = |&index: &usize| {
        run.len() <= LONGEST_RUN
            || index < 3
            || index + 2 >= run.len()
            || Some(index) == worst
            || Some(run[index].tap) == report.tap
    };
    let indices: Vec<usize> = (0..run.len()).collect();
    let groups = indices.chunk_by(|a, b| !is_shown(a) && !is_shown(b));
    let rows = groups.map(|group| match group {
        [index] => tap_row(report, run[*index]),
        _ => (vec![format!("... {} more", group.len())], Style::new().dimmed()),
    });
    rows.collect()
}

fn tap_row(report: &Report, tap: &TapReport) -> (Vec<String>, Style) {
    let is_first = Some(tap.tap) == report.tap;
    let floor = if tap.floor > 0.0 { words::relative_error(tap.floor) } else { String::new() };
    let bar = if tap.floor > 0.0 && !tap.is_mostly_non_finite() { bar(tap.median / tap.floor) } else { String::new() };
    let status = if is_first { format!("{}  <- first", Status::Diverged) } else { tap.status.to_string() };
    let style = match tap.status {
        _ if is_first => colour(Status::Diverged).bold(),
        Status::Match | Status::Noise => Style::new(),
        status => colour(status),
    };
    (vec![tap.tap.to_string(), sentences::median(tap), sentences::worst(tap), floor, bar, status], style)
}

/// One block for each doubling from a quarter of the floor on.
fn bar(ratio: f64) -> String {
    const BLOCKS: usize = 12;
    let blocks = ((ratio.log2() + 3.0).round().max(0.0) as usize).min(BLOCKS);
    let number = match ratio {
        ..0.05 => "<0.1".to_owned(),
        ..9.95 => format!("{ratio:.1}"),
        ..9999.5 => format!("{ratio:.0}"),
        _ => format!("{ratio:.0e}"),
    };
    format!("{number:>4}x {}", "█".repeat(blocks))
}

/// The sentence, and the experts with the largest errors.
fn experts(report: &Report) -> String {
    let Some(experts) = &report.experts else { return String::new() };
    let mut groups: Vec<_> = experts.groups.iter().collect();
    groups.sort_by(|a, b| b.median.total_cmp(&a.median));
    let mut out = labelled("experts", &experts.sentence());
    let line = |cells: [&dyn Display; 4]| {
        format!("{:LABEL_WIDTH$}{:>6}{:>6}{:>7}{:>8}", "", cells[0], cells[1], cells[2], cells[3])
    };
    out += &(paint(&line([&"expert", &"rows", &"wrong", &"median"]), Style::new().dimmed()) + "\n");
    for group in groups.iter().take(LONGEST_RUN.max(experts.wrong.len())) {
        let style = if experts.wrong.contains(&group.expert) { colour(Status::Diverged) } else { Style::new() };
        let cells = line([&group.expert, &group.rows, &group.wrong_rows, &words::relative_error(group.median)]);
        out += &(paint(&cells, style) + "\n");
    }
    out
}

fn choices(report: &Report) -> String {
    let mut out = String::new();
    if let Some(argmax) = &report.argmax {
        out += &labelled("argmax", &sentences::agreement(report, argmax));
        out.extend(sentences::agreement_along(argmax).map(|along| labelled("", &along)));
    }
    out.extend(report.parting.map(|parting| labelled("decode", &sentences::parting(report, parting))));
    out
}

fn closing(report: &Report) -> String {
    let lists = [("Unchecked", tap_list(report.unchecked.iter().copied())), ("Not read", some_of(&report.ignored))];
    let notices = report.notices.iter().map(|notice| ("Note", notice.clone()));
    let lines = lists.into_iter().chain(notices).chain([("Next", report.next.clone())]);
    lines.filter(|(_, text)| !text.is_empty()).map(|(label, text)| labelled(label, &text)).collect()
}

fn labelled(label: &str, text: &str) -> String {
    paint(&format!("{label:LABEL_WIDTH$}"), Style::new().bold()) + &wrapped(text, LABEL_WIDTH)
}

/// Lines that are broken between words and start at the column `indent`, where the cursor already is.
fn wrapped(text: &str, indent: usize) -> String {
    let terminal = terminal_size_of(std::io::stdout());
    let width = terminal.map_or(WIDTHS.1, |(Width(columns), _)| usize::from(columns).clamp(WIDTHS.0, WIDTHS.1));
    let (mut out, mut column, mut in_command) = (String::new(), indent, false);
    let text = printable(text);
    // A command in backticks stays on one line, so that it can be copied.
    let words = text.split(|c| {
        in_command ^= c == '`';
        c == ' ' && !in_command
    });
    for word in words {
        let length = word.chars().count();
        if column > indent {
            let fits = column + 1 + length <= width;
            out += &if fits { " ".to_owned() } else { format!("\n{:indent$}", "") };
            column = if fits { column + 1 } else { indent };
        }
        out += word;
        column += length;
    }
    out + "\n"
}

pub(super) fn colour(status: Status) -> Style {
    match status {
        Status::Match | Status::Noise => AnsiColor::Green.on_default(),
        Status::Unclear | Status::Mistapped => AnsiColor::Yellow.on_default(),
        Status::Diverged => AnsiColor::Red.on_default(),
    }
}

pub(super) fn paint(text: &str, style: Style) -> String {
    format!("{style}{text}{style:#}")
}
