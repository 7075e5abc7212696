//! The frame of each figure: its heading, its caption and its numbers as a table.

use maud::{Markup, html};

use super::{chart, summary};
use crate::render::{gate, sentences};
use crate::words::{self, count};
use crate::{Agreement, Report, TapReport};

const LISTED_FLIPS: usize = 20;

pub(super) fn taps(report: &Report) -> Markup {
    let floats = report.float_taps();
    html! {
        @if !floats.is_empty() {
            section.taps {
                h2 { "Error by tap" }
                p.caption {
                    "Each dot is the relative error of the median row, and its line reaches to the worst row. "
                    "The band is the same range for a healthy port at " (report.precision) "."
                }
                div.scroll { (chart::render(&floats, report.tap)) }
                details { summary { (count(floats.len(), "tap")) " as a table" } (tap_table(&floats)) }
            }
        }
    }
}

fn tap_table(taps: &[&TapReport]) -> Markup {
    html! {
        div.scroll { table.numbers {
            tr { th { "tap" } th { "median" } th { "max" } th { "floor" } th { "status" } }
            @for tap in taps {
                tr {
                    td { (tap.tap) }
                    td { (sentences::median(tap)) }
                    td { (sentences::worst(tap)) }
                    td { (words::relative_error(tap.floor)) }
                    td class=(tap.status) { (tap.status) }
                }
            }
        } }
    }
}

/// A bar for each expert, as high as the median error of its rows.
pub(super) fn experts(report: &Report) -> Markup {
    html! {
        @if let Some(experts) = &report.experts {
            @let largest = experts.groups.iter().map(|group| group.median).fold(f64::MIN_POSITIVE, f64::max);
            section {
                h2 { "Error by expert" }
                p.caption {
                    (experts.sentence()) " Each bar is the median error of one expert's rows, up to "
                    (words::relative_error(largest)) "."
                }
                ol.experts {
                    @for group in &experts.groups {
                        @let median = words::relative_error(group.median);
                        li.wrong[experts.wrong.contains(&group.expert)]
                            title={ (group.wrong_rows) " of " (count(group.rows, "row")) " wrong, median " (median) } {
                            i style={ "height: " (format!("{:.0}", 80.0 * group.median / largest)) "px" } {}
                            (group.expert)
                        }
                    }
                }
            }
        }
    }
}

/// The tracks share one axis of rows. The script removes those that it has nothing for.
pub(super) fn rows(report: &Report) -> Markup {
    let has_floor = report.argmax.as_ref().is_some_and(|argmax| argmax.floor.is_some());
    let agreement = report.argmax.as_ref().map(|argmax| sentences::agreement(report, argmax)).unwrap_or_default();
    let parting = report.parting.map(|parting| sentences::parting(report, parting)).unwrap_or_default();
    html! {
        section.rows {
            h2 { "Along the prompt" button.reset hidden { "Show all rows" } }
            p.caption { "Hover for a row's token and values. Drag to zoom." }
            noscript { p { "These figures need JavaScript." } }
            canvas data-track="ruler" role="img" aria-label="Row numbers and the pictures' spans" {}
            figure {
                figcaption { h3 { "Error by layer and row" } span.legend {} }
                canvas data-track="heat" role="img" aria-label="Heat map of the error by layer and row" {}
            }
            figure {
                figcaption {
                    h3 { "Next-token agreement" }
                    span {
                        i.key.moving {} "moving average"
                        @if has_floor { i.key.healthy {} "healthy" }
                        i.key.clear {} "clear flip" i.key.near-tie {} "near-tie"
                    }
                }
                canvas data-track="agreement" role="img" aria-label="Agreement along the prompt" {}
            }
            figure {
                figcaption {
                    h3 { "Positions" }
                    span { i.key.reference {} "reference" i.key.port {} "port" i.key.wrong {} "they differ" }
                }
                canvas data-track="positions" role="img" aria-label="The t, h and w planes of both sides" {}
            }
            dl { (summary::fact("Agreement", &agreement)) (summary::fact("Decode", &parting)) }
            @if let Some(argmax) = &report.argmax { (costliest_flips(report, argmax)) }
        }
    }
}

fn costliest_flips(report: &Report, argmax: &Agreement) -> Markup {
    let mut flips: Vec<_> = argmax.choices.iter().filter(|choice| !choice.agrees()).collect();
    flips.sort_by(|a, b| b.regret.unwrap_or(0.0).total_cmp(&a.regret.unwrap_or(0.0)));
    let rows: Vec<_> = flips.iter().take(LISTED_FLIPS).map(|choice| gate::flip(report, choice)).collect();
    html! {
        @if !rows.is_empty() {
            details {
                summary { (rows.len()) " of " (count(flips.len(), "flip")) ", costliest first" }
                (summary::flips(&rows))
            }
        }
    }
}

pub(super) fn pictures(report: &Report) -> Markup {
    html! {
        @if !report.subject.spans.is_empty() {
            section.pictures {
                h2 { "Error over the picture" select aria-label="Tap" {} }
                p.caption {
                    "Each cell is one image row, on the part of the picture that it stands for. "
                    "Colours are the heat map's."
                }
                div.gallery {}
            }
        }
    }
}
