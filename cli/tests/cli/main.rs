//! Drives the real `mdtrt` program. One binary, so that it links once.

mod folders;
mod inspect;
mod measure;
mod run;
mod stopping;
mod support;
mod trtexec;
