//! The options with which `ssh` reaches a task, as `ssh_config` and `ssh -o` take them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::key;
use crate::{cli::client::MasterFlag, rpc::Address};

/// Each is `KEY VALUE`. It makes the key that they name.
pub fn for_user(user: &str, master: &MasterFlag) -> Result<Vec<String>> {
    let key = key::default_path()?;
    key::create_if_missing(&key)?;
    // An editor starts ssh with its own PATH, variables and directory, so all is spelled out.
    let master = match master.master.clone() {
        Some(Address::Socket(path)) => Some(Address::Socket(std::path::absolute(path)?)),
        other => other,
    };
    let program = std::env::current_exe()?;
    let mut proxy = format!("{} ssh-proxy", shell_word(text_of(&program)?));
    proxy += &format!(" --key {}", shell_word(text_of(&key)?));
    if let Some(master) = master {
        proxy += &format!(" --master {}", shell_word(&master.to_string()));
    }
    let options = vec![
        format!("User {}", config_word(user)),
        format!("ProxyCommand {} '%h'", escape_tokens(&proxy)),
        format!("IdentityFile {}", escape_tokens(&config_word(text_of(&key)?))),
        "IdentitiesOnly yes".to_owned(),
        "PreferredAuthentications publickey".to_owned(),
        // Each connection has a new host key. It is the tunnel that proves who is at the other end.
        "StrictHostKeyChecking no".to_owned(),
        "UserKnownHostsFile /dev/null".to_owned(),
        "LogLevel ERROR".to_owned(),
    ];
    for option in &options {
        ensure!(!option.contains(char::is_control), "ssh cannot take the option `{option}`");
    }
    Ok(options)
}

fn text_of(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("the path {} is not UTF-8", path.display()))
}

fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:,".contains(c))
}

fn shell_word(text: &str) -> String {
    if is_plain(text) { text.to_owned() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn config_word(text: &str) -> String {
    match is_plain(text) {
        true => text.to_owned(),
        false => format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"")),
    }
}

/// ssh replaces `%h` and the like in some values.
fn escape_tokens(text: &str) -> String {
    text.replace('%', "%%")
}
