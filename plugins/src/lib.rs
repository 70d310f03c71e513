//! The plugins, with no TensorRT in them: the shim and the C API both drive [`Plugin`].
//!
//! An [`Operation`] and its fields make a [`LayerSpec`], which is what an engine saves. A [`Plugin`] is
//! one of the objects that stand for a layer in a builder, an engine or an execution context.

#![forbid(unsafe_code)]

mod context;
mod field;
mod fields;
mod layer_spec;
pub mod legacy;
mod operations;
mod plugin;
mod prepared;
mod raw;
mod scan;
mod schema;
mod signature;
mod state;
mod tensor;

pub use context::connect;
pub use field::{FieldSpec, Value};
pub use layer_spec::LayerSpec;
pub use operations::{End, Operation, operation, operations};
pub use plugin::{Phase, Plugin};
pub use raw::{CHAR, FLOAT32, INT32, INT64, RawField, field_width};
pub use scan::{Scan, scan};
pub use schema::schema;
pub use signature::MAX_TENSORS;
pub use tensor::{DimRule, Tensor, TensorDesc};

/// The plugins' namespace in TensorRT, and their domain in ONNX.
pub const NAMESPACE: &str = "mdtrt";

/// The plugins' version in TensorRT.
pub const VERSION: &str = "1";

/// The one field that an engine saves.
pub const STATE_FIELD: &str = "state";
