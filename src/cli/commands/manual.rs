//! Writes the man pages and shell completions for a package.

use std::path::Path;

use anyhow::Result;
use clap_complete::Shell;

pub fn write(mut command: clap::Command, dir: &Path) -> Result<u8> {
    clap_mangen::generate_to(command.clone(), dir)?;
    // clap would offer hidden commands as completions too, so they are left out here.
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()).cloned();
    command = clap::Command::new("berth")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommands(shown.collect::<Vec<_>>());
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut command, "berth", dir)?;
    }
    Ok(0)
}
