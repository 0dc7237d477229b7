//! Parses YAML into a tree whose nodes know their line numbers. Scalars stay as they were typed, so
//! `1.10` and `no` are text.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io::{self, Read},
    path::{Path, PathBuf},
    rc::Rc,
};

use saphyr_parser::{Event, Parser, ScalarStyle};

use crate::model::{OsText, printable};

const MAX_DEPTH: usize = 32;
/// The limit on a document's size with every alias expanded.
const MAX_EXPANDED_BYTES: usize = 8 << 20;
/// The limit on the entries that a document's merge keys copy, all together.
const MAX_MERGED_ENTRIES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{}:{}: {}", path.display(), problem.line, problem.message)]
    Invalid { path: PathBuf, problem: Problem },
}

/// A mistake in a file, with its line.
#[derive(Debug, PartialEq)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}

#[derive(Clone)]
pub struct Node {
    pub line: usize,
    pub value: Rc<Value>,
    /// Set for an unquoted `null` or `~`. As a map's value it means "unset", but in a list it is
    /// text.
    is_null: bool,
    /// Roughly the bytes that it would take with every alias expanded.
    size: usize,
    /// The levels of nesting in it. A scalar has 0.
    depth: usize,
}

pub enum Value {
    /// No value was written, as in `key:`.
    Nothing,
    Text(String),
    List(Vec<Node>),
    /// Keys are text, and none comes twice.
    Map(Vec<(Node, Node)>),
}

/// Reads and parses the file, and passes its root to `interpret`. Adds the path to any error.
pub fn read<T>(
    path: &Path,
    interpret: impl FnOnce(&Node) -> Result<T, Problem>,
) -> Result<T, FileError> {
    let unreadable = |cause| FileError::Unreadable { path: path.to_owned(), cause };
    read_from(std::fs::File::open(path).map_err(unreadable)?, path, interpret)
}

/// The same for a file that is open already. `path` is only what errors call it.
pub fn read_from<T>(
    file: impl Read,
    path: &Path,
    interpret: impl FnOnce(&Node) -> Result<T, Problem>,
) -> Result<T, FileError> {
    let unreadable = |cause| FileError::Unreadable { path: path.to_owned(), cause };
    let text = super::text::read(file).map_err(unreadable)?;
    let interpreted = parse(&text).and_then(|root| interpret(&root));
    let invalid = |problem| FileError::Invalid { path: path.to_owned(), problem };
    interpreted.map_err(|problem| invalid(name_odd_space(problem, &text)))
}

/// A space that was pasted from a web page looks like any other, and is none to YAML. The parser
/// often fails only on the line after it.
fn name_odd_space(mut problem: Problem, text: &str) -> Problem {
    let is_odd = |c: &char| !c.is_ascii() && (c.is_whitespace() || *c == '\u{200b}');
    let lines = (1..=problem.line).zip(text.lines());
    let uncommented =
        lines.map(|(number, line)| (number, line.split('#').next().unwrap_or_default()));
    let with_content = uncommented.filter(|(_, line)| !line.trim_ascii().is_empty());
    let nearest: Vec<(usize, &str)> = with_content.collect();
    let mut last_two = nearest.iter().rev().take(2);
    let found = last_two.find_map(|(number, line)| Some((number, line.chars().find(is_odd)?)));
    if let Some((line, space)) = found {
        let name = if space == '\u{a0}' { "a no-break space" } else { "an unusual space" };
        let code = u32::from(space);
        problem.message +=
            &format!("\n  help: line {line} has {name} (U+{code:04X}); type an ordinary one there");
    }
    problem
}

/// A list or map whose end the parser has not reached yet.
#[derive(Default)]
struct OpenCollection {
    line: usize,
    /// The parser's id for its anchor, or 0 if it has none.
    anchor: usize,
    /// For a map, keys and values in turn.
    items: Vec<Node>,
}

pub fn parse(text: &str) -> Result<Node, Problem> {
    let mut anchors: BTreeMap<usize, Node> = BTreeMap::new();
    let mut open: Vec<OpenCollection> = Vec::new();
    let mut root: Option<Node> = None;
    let mut merged_entries = 0;
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (event, span) = event.map_err(|error| Problem {
            line: error.marker().line(),
            message: format!("this is not YAML: {}", error.info()),
        })?;
        let line = span.start.line();
        let is_map = event == Event::MappingEnd;
        let problem = |message: String| Problem { line, message };
        let (node, anchor) = match event {
            Event::SequenceStart(anchor, _) | Event::MappingStart(anchor, _) => {
                open.push(OpenCollection { line, anchor, items: Vec::new() });
                if open.len() > MAX_DEPTH {
                    return Err(too_deep(line));
                }
                continue;
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let OpenCollection { line, anchor, items } = open.pop().unwrap_or_default();
                merged_entries += if is_map { count_merged(&items) } else { 0 };
                if merged_entries > MAX_MERGED_ENTRIES {
                    let message =
                        format!("`<<` may copy {MAX_MERGED_ENTRIES} entries at most, in all");
                    return Err(Problem { line, message });
                }
                (Node::collection(line, items, is_map)?, anchor)
            }
            Event::Scalar(text, style, anchor, _) => (Node::scalar(line, &text, style), anchor),
            Event::Alias(anchor) => {
                let node =
                    anchors.get(&anchor).ok_or(problem("an alias cannot contain itself".into()))?;
                (Node { line, ..node.clone() }, 0)
            }
            _ => continue,
        };
        if anchor != 0 {
            anchors.insert(anchor, node.clone());
        }
        match open.last_mut() {
            Some(parent) => parent.items.push(node),
            None if node.is_nothing() => {}
            None if root.is_none() => root = Some(node),
            None => return Err(node.problem("a second document begins here, and one is allowed")),
        }
    }
    Ok(root.unwrap_or_else(|| Node::scalar(1, "", ScalarStyle::Plain)))
}

fn too_deep(line: usize) -> Problem {
    Problem { line, message: format!("this is nested deeper than the limit of {MAX_DEPTH}") }
}

impl Node {
    fn scalar(line: usize, text: &str, style: ScalarStyle) -> Self {
        let is_nothing = style == ScalarStyle::Plain && text.is_empty();
        let value = if is_nothing { Value::Nothing } else { Value::Text(text.to_owned()) };
        let is_null = style == ScalarStyle::Plain && matches!(text, "null" | "Null" | "NULL" | "~");
        Self { line, value: Rc::new(value), is_null, size: text.len() + 1, depth: 0 }
    }

    fn collection(line: usize, items: Vec<Node>, is_map: bool) -> Result<Self, Problem> {
        let size = items.iter().map(|item| item.size).sum::<usize>() + 1;
        let depth = items.iter().map(|item| item.depth).max().unwrap_or(0) + 1;
        if size > MAX_EXPANDED_BYTES {
            let message = "with its aliases written out, this passes the limit of 8 MiB".to_owned();
            return Err(Problem { line, message });
        } else if depth > MAX_DEPTH {
            return Err(too_deep(line));
        }
        let value = if is_map { Value::Map(entries(&items)?) } else { Value::List(items) };
        Ok(Self { line, value: Rc::new(value), is_null: false, size, depth })
    }

    pub fn problem(&self, message: impl Display) -> Problem {
        Problem { line: self.line, message: message.to_string() }
    }

    pub fn boolean(&self) -> Result<bool, Problem> {
        self.parsed(|text| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Ok(true),
            "false" | "no" | "off" => Ok(false),
            _ => Err("expected true or false"),
        })
    }

    pub fn is_nothing(&self) -> bool {
        matches!(*self.value, Value::Nothing)
    }

    pub fn text(&self) -> Result<&str, Problem> {
        match &*self.value {
            Value::Text(text) => Ok(text),
            Value::Nothing => Ok(""),
            _ => Err(self.problem("expected a single value, and not a list or a map")),
        }
    }

    /// Converts the node's text with `parse`, and adds the line to any error.
    pub fn parsed<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, Problem> {
        let text = self.text()?;
        parse(text).map_err(|error| {
            self.problem(format_args!("bad value `{}`: {error}", OsText::from(text)))
        })
    }

    /// The items of a list. A single value counts as a list of one.
    pub fn items(&self) -> &[Node] {
        match &*self.value {
            Value::List(items) => items,
            Value::Nothing => &[],
            _ => std::slice::from_ref(self),
        }
    }

    pub fn entries(&self) -> Result<&[(Node, Node)], Problem> {
        match &*self.value {
            Value::Map(entries) => Ok(entries),
            Value::Nothing => Ok(&[]),
            _ => Err(self.problem("expected `key: value` entries")),
        }
    }

    /// The entries of a map whose keys must be among `known`, in any case and with `-` or `_`.
    /// Those whose value is `null` are left out.
    pub fn fields<'a>(&self, known: &[&'a str]) -> Result<BTreeMap<&'a str, &Node>, Problem> {
        let normalize = |key: &str| key.to_ascii_lowercase().replace('_', "-");
        let mut fields = BTreeMap::new();
        for (key, value) in self.entries()? {
            let text = key.text()?;
            let Some(name) = known.iter().find(|name| normalize(name) == normalize(text)) else {
                let text = OsText::from(text);
                let known = known.join(", ");
                return Err(
                    key.problem(format_args!("unknown key `{text}`\n  help: the keys are {known}"))
                );
            };
            if fields.insert(*name, value).is_some() {
                return Err(key.problem(format_args!("the key `{name}` comes twice")));
            }
        }
        fields.retain(|_, value| !value.is_null && !value.is_nothing());
        Ok(fields)
    }
}

/// How many entries a map with these keys and values takes from others.
fn count_merged(items: &[Node]) -> usize {
    let merges = items.as_chunks().0.iter().filter(|[key, _]| key.text() == Ok("<<"));
    merges.flat_map(|[_, maps]| maps.items()).map(|map| map.entries().map_or(0, <[_]>::len)).sum()
}

/// Pairs keys with values, and adds the entries that a merge key (`<<`) refers to.
fn entries(items: &[Node]) -> Result<Vec<(Node, Node)>, Problem> {
    let mut entries = Vec::new();
    let mut merged = Vec::new();
    let mut seen = BTreeMap::new();
    for [key, value] in items.as_chunks().0 {
        if let Some(line) = seen.insert(key.text()?, key.line) {
            let key_text = printable(key.text()?);
            return Err(key.problem(format_args!("the key `{key_text}` is on line {line} already")));
        } else if key.text()? == "<<" {
            merged.extend(value.items());
        } else {
            entries.push((key.clone(), value.clone()));
        }
    }
    for map in merged {
        for (key, value) in map.entries()? {
            if seen.insert(key.text()?, key.line).is_none() {
                entries.push((key.clone(), value.clone()));
            }
        }
    }
    Ok(entries)
}
