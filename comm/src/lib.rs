//! Moves and reduces tensors between ranks. It makes no call to TensorRT, and parses no field.

mod call;
pub mod diagnostics;
mod error;
mod failure;
mod gpu;
mod health;
mod host;
mod memory;
pub mod process;
mod rendezvous;
pub mod settings;
mod transport;
mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use call::*;
pub use error::{Error, ErrorKind, Result};
pub use mdtrt_kernels::QuantKind;
pub use memory::{Buffer, MemoryKind, Stream};
#[doc(hidden)]
pub use rendezvous::fuzz_message;
pub use rendezvous::{Directory, random};
pub use settings::{Settings, TransportChoice};
pub use world::{BUILD, Channel, ChannelKey, RankSource, World, WorldConfig, check};

/// Locks `mutex`. A panic that was caught at the library's edge must not spread to later calls.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
