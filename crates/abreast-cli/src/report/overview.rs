//! The top of the report: the headline figures, the advice, and where the time went.

use abreast_core::units::format_size;
use abreast_record::{Summary, Times};
use maud::{Markup, html};

use super::PARTS;
use crate::figures::{self, rate, seconds, whole};
use crate::page::{self, Tone, chart, tile};
use crate::runs::Run;

pub fn headline(run: &Run, summary: &Summary) -> Markup {
    let (start, end) = run.record.period();
    let lead = &summary.workers[0].total;
    let advice = summary.advice(&run.record);
    html! {
        div.tiles {
            @if summary.samples > 0 { (tile(&rate(summary.samples_per_second), "samples a second")) }
            (tile(&seconds(summary.steps_per_second.recip()), "a step"))
            (tile(&whole(summary.steps), "steps"))
            (tile(&seconds(end - start), "from start to end"))
            @if lead.collectives > 0 {
                (tile(&format_size(lead.bytes / lead.count.max(1)), "exchanged a step"))
            }
        }
        div.callout.(advice.limit) {
            h2 { "To go faster" }
            p { (page::prose(&figures::sentence(&advice.text))) }
        }
    }
}

pub fn time(summary: &Summary) -> Markup {
    let has_gpus = summary.workers.iter().any(|worker| worker.total.device_memory.is_some());
    let body = html! {
        (bar("large", &summary.time))
        (chart::legend(figures::placed_time_parts(&summary.time).map(|(at, words)| (PARTS[at], words))))
        div.scroll { table {
            tr {
                th { "Worker" } th.number { "Last step" } th.number { "Share" }
                th.number { "Peak memory" } @if has_gpus { th.number { "On its GPU" } }
                th { "Time" }
            }
            @for worker in &summary.workers { tr {
                td {
                    (worker.rank)
                    @if summary.straggler == Some(worker.rank) {
                        " " (page::badge(Tone::Bad, "straggler"))
                    }
                }
                td.number { (whole(worker.step)) }
                td.number { (figures::share(worker.share)) }
                td.number { (format_size(worker.total.memory)) }
                @if has_gpus { td.number { (format_size(worker.total.device_memory.unwrap_or(0))) } }
                td.wide.middle { (bar("small", &worker.time)) }
            } }
        } }
    };
    let about = "All workers together, then each. Start-up and the first step are left out.";
    page::section("Where the time went", about, body)
}

fn bar(size: &str, times: &Times) -> Markup {
    let parts =
        figures::placed_time_parts(times).map(|(at, words)| (PARTS[at], times.parts()[at], words));
    html! {
        div.bar.(size) role="img" aria-label=(figures::time_parts(times).join(", ")) {
            @for (class, fraction, words) in parts.filter(|(_, part, _)| *part >= 0.001) {
                span.(class) style=(format!("flex:{:.1}", fraction * 1e3)) title=(words) {}
            }
        }
    }
}
