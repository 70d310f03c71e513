//! The wording of group failures, shared by all transports.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Error, Header, settings};

pub(crate) const REBOUND: &str =
    "the world was rebound; synchronise before rebinding, and capture graphs again afterwards";

/// How a member left its channel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Departure {
    /// It said goodbye.
    Finished,
    /// Its socket closed.
    Vanished,
    /// It failed with this message.
    Failed(String),
}

impl fmt::Display for Departure {
    /// Follows "rank N".
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Finished => f.write_str("has left the group"),
            Self::Vanished => f.write_str("has exited or lost its connection (see its output)"),
            Self::Failed(cause) => write!(f, "has failed: {cause}"),
        }
    }
}

/// Why a call failed. `missing` and `other` are ranks.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    Timeout { missing: u32, waited: Duration },
    Left { missing: u32, how: Departure },
    Mismatch { other: u32, theirs: Option<Box<Header>> },
    InUse,
    Rebound,
    Other(String),
}

impl Fault {
    /// The error of `rank`, whose calls on the channel are numbered from 1.
    pub fn describe(&self, rank: u32, call_number: u64, mine: &Header) -> Error {
        let hint = match self {
            Self::Mismatch { theirs: Some(theirs), .. } if theirs.model() != mine.model() => {
                ". Their `model` differs, so they hold shards of two builds or two models"
            }
            _ => "",
        };
        Error::group_failed(format!("rank {rank}, call {call_number}, {mine}: {self}{hint}"))
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self {
            Self::Timeout { missing, waited } => format!(
                "timed out after {:.1} s waiting for rank {missing}; if that rank is only slow, \
                 raise {}",
                waited.as_secs_f64(),
                settings::TIMEOUT
            ),
            Self::Left { missing, how: how @ Departure::Failed(_) } => {
                format!("rank {missing} {how}")
            }
            Self::Left { missing, how } => format!(
                "rank {missing} {how}. Every rank must make the same number of calls; with \
                 trtexec, use `mdtrt trtexec` or pass --warmUp=0 --duration=0 --iterations=N"
            ),
            Self::Mismatch { other, theirs } => format!(
                "rank {other} called {} instead; all ranks must make the same calls in the same \
                 order (`mdtrt inspect` compares their engines)",
                theirs.as_deref().map_or("something else".into(), Header::to_string)
            ),
            Self::InUse => "two calls ran at once on one channel; give engines that run at the \
                            same time different `channel` fields, and chain one engine's collectives with \
                            `has_after` and `has_token`"
                .into(),
            Self::Rebound => REBOUND.into(),
            Self::Other(cause) => cause.clone(),
        };
        f.write_str(&cause)
    }
}
