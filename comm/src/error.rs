//! The one error type. Its message names the cause and, where there is one, the remedy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of anything that can fail in mdtrt.
pub type Result<T> = std::result::Result<T, Error>;

/// What a caller can do about an error. Each kind is one status code of the C API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// A field, tensor, argument or saved state is wrong.
    Invalid,
    /// The launch, a setting or the machine does not allow the call.
    Environment,
    /// A group has failed, and stays failed.
    GroupFailed,
    /// A bug in mdtrt.
    Internal,
}

/// A failure with a message for the user.
// Boxed, so that every step of a call that goes well returns its `Ok` in a register.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Error(Box<Failure>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Failure {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the given kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Failure { kind, message: message.into() }))
    }

    /// See [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// See [`ErrorKind::Environment`].
    pub fn environment(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Environment, message)
    }

    /// See [`ErrorKind::GroupFailed`].
    pub fn group_failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::GroupFailed, message)
    }

    /// The error's kind.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The same error, with `context` before its message.
    #[must_use]
    pub fn within(self, context: impl fmt::Display) -> Self {
        Self::new(self.0.kind, format!("{context}: {}", self.0.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
