//! Moves and reduces tensors between ranks. Knows nothing of TensorRT or of plugin fields.

mod call;
mod channel;
pub mod diagnostics;
mod error;
mod failure;
mod gemm;
mod gpu;
mod health;
mod host;
mod identity;
mod launcher;
mod memory;
pub mod process;
mod recent;
mod rendezvous;
pub mod settings;
mod stand_in;
mod transport;
mod types;
mod validate;
mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use call::{Call, Collective, Fusion, Group, Header, Norm, Quant};
pub use channel::{Channel, ChannelKey};
pub use error::{Error, ErrorKind, Result};
pub use gemm::Gemm;
pub use identity::{RankSource, WorldConfig};
pub use memory::{Buffer, MemoryKind, Stream};
#[doc(hidden)]
pub use rendezvous::fuzz_message;
pub use rendezvous::{Directory, random};
pub use settings::{Settings, TransportChoice};
pub use types::{DataType, ReduceOp};
pub use world::{World, check};

/// Locks `mutex`. A panic that was caught at the library's edge must not spread to later calls.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
