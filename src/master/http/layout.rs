//! The HTML that the web pages share. Maud escapes all text that is put into them.

use std::collections::BTreeMap;

use maud::{DOCTYPE, Markup, html};

use crate::{
    model::{Quantities, printable},
    rpc::WireEnum,
};

pub fn page(title: &str, content: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                link rel="icon" href="data:,";
                link rel="stylesheet" href="page.css";
                script src="page.js" defer {}
            }
            body {
                p #stale role="status" hidden {}
                header { h1 { a href="." { "Berth" } } }
                main { (content) }
            }
        }
    };
    page.into_string()
}

/// `page.js` keeps an element that has an id in place through updates.
pub fn table(id: &str, header: &[&str], rows: Markup) -> Markup {
    html! { div .scroll id=(id) { table { thead { tr { @for name in header { th { (name) } } } } tbody { (rows) } } } }
}

/// The first line of a user's or a peer's text. Control characters, and those that change the
/// direction of writing, are escaped as they are for a terminal.
pub fn text(text: &str) -> String {
    printable(text.lines().next().unwrap_or_default()).into_owned()
}

/// A label for a job's or a task's state, from its number on the wire.
pub fn state<T: WireEnum + ToString>(number: i32) -> Markup {
    let name = T::from_wire(number).map(|state| state.to_string()).unwrap_or_default();
    html! { span class={ "state " (name.trim_start_matches("TASK_").to_lowercase()) } { (name) } }
}

pub fn time(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis)
        .unwrap_or_default()
        .strftime("%Y-%m-%d %H:%M:%S UTC")
        .to_string()
}

pub fn amounts(wire: &BTreeMap<String, u64>) -> Quantities {
    wire.try_into().unwrap_or_default()
}
