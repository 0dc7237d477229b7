//! One file for each command.

pub mod agents;
pub mod daemons;
pub mod doctor;
pub mod events;
pub mod exec;
pub mod gpus;
pub mod images;
pub mod kill;
pub mod login;
pub mod logs;
pub mod manual;
pub mod migrate;
pub mod ps;
pub mod queues;
pub mod run;
pub mod show;
pub mod submit;
pub mod token;
pub mod unfence;
pub mod usage;
pub mod wait;
