//! A bar for each of the last seven days, divided among the queues that had GPUs then.

use std::{collections::BTreeMap, time::Duration};

use maud::{Markup, html};

use crate::{
    model::{Time, ledger::Day},
    rpc::pb,
};

const DAYS: u32 = 7;
const DAY: Duration = Duration::from_hours(24);
/// `page.css` has a colour for each, and one more for all the others.
const QUEUES_NAMED: usize = 5;

fn first_day() -> Time {
    Day::of(Time::now().minus(DAY * (DAYS - 1))).start()
}

pub fn request() -> pb::GetUsageRequest {
    pb::GetUsageRequest { since_ms: Some(first_day().0), by_day: true, ..Default::default() }
}

pub fn render(totals: &[pb::UsageTotal]) -> Markup {
    let mut by_queue: BTreeMap<&str, f64> = BTreeMap::new();
    for total in totals {
        *by_queue.entry(&total.queue).or_default() += total.granted_seconds;
    }
    let mut largest: Vec<(&str, f64)> = by_queue.into_iter().collect();
    largest.sort_by(|a, b| b.1.total_cmp(&a.1));
    let has_others = largest.len() > QUEUES_NAMED;
    let mut names: Vec<&str> =
        largest.into_iter().take(QUEUES_NAMED).map(|(name, _)| name).collect();
    names.sort_unstable();
    names.extend(has_others.then_some("others"));

    let days: Vec<Time> = (0..DAYS).map(|count| first_day().plus(DAY * count)).collect();
    let mut hours = vec![vec![0.0; names.len()]; days.len()];
    for total in totals {
        let Some(day) = days.iter().position(|day| Some(day.0) == total.day_ms) else { continue };
        let series = names.iter().position(|name| *name == total.queue).unwrap_or(names.len() - 1);
        hours[day][series] += total.granted_seconds / 3600.0;
    }
    let most = hours.iter().map(|day| day.iter().sum()).fold(f64::MIN_POSITIVE, f64::max);
    html! {
        div #chart {
            div .days { @for (day, hours) in days.iter().zip(&hours) { (bar(*day, hours, &names, most)) } }
            nav {
                @for (series, name) in names.iter().enumerate() {
                    span class={ "key series" (series) } { (name) " " b { (format!("{:.1}", hours.iter().map(|day| day[series]).sum::<f64>())) } }
                }
            }
        }
    }
}

fn bar(day: Time, hours: &[f64], names: &[&str], most: f64) -> Markup {
    let up_to = |count: usize| hours[..count].iter().fold(0.0, |sum, hours| sum + hours);
    let label = jiff::Timestamp::from_millisecond(day.0).unwrap_or_default().strftime("%a %-d");
    html! {
        div {
            svg viewBox="0 0 1 1" preserveAspectRatio="none" {
                @for (series, name) in names.iter().enumerate() {
                    rect class={ "series" (series) } width="1" y=(1.0 - up_to(series + 1) / most) height=(hours[series] / most) {
                        title { (name) ": " (format!("{:.1}", hours[series])) }
                    }
                }
            }
            b { (format!("{:.1}", up_to(hours.len()))) } br; small { (label) }
        }
    }
}
