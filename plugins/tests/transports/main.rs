//! The plugins and their worlds on every transport. See docs/testing.md.

// What the tests are made of.
mod arena;
mod case;
mod channels;
mod cuda;
mod job;
mod logs;
mod numbers;
#[allow(dead_code)]
#[path = "../plugins/support.rs"]
mod plugin_support;
mod process;
mod rank;
mod reference;

// The tests.
mod choice;
mod collectives;
mod faults;
mod gemm;
mod graphs;
mod kills;
mod meeting;
mod norm;
mod pipeline;
mod processes;
mod refusals;
mod repeats;
mod resources;
mod soak;
mod stalls;
mod streams;
mod worlds;
