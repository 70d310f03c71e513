//! Everything that crosses between Rust and the C++ shim.

use crate::factory::Factory;
use crate::trt_plugin::TrtPlugin;

pub use ffi::*;

// The bridge declares functions that are documented where they are defined.
#[allow(clippy::missing_safety_doc)]
#[cxx::bridge(namespace = "mdtrt")]
mod ffi {
    /// Laid out as `nvinfer1::PluginTensorDesc`.
    struct RawDesc {
        dim_count: i32,
        dims: [i64; 8],
        type_code: i32,
        format: i32,
        scale: f32,
    }

    /// Laid out as `nvinfer1::PluginField` and as `mdtrt_field`.
    struct CField {
        name: *const c_char,
        data: *const u8,
        type_code: i32,
        length: i32,
    }

    /// The next dimension of `output` is `inputs[input].dims[axis] * times / over`, or `times`.
    struct OutputDim {
        output: usize,
        is_constant: bool,
        input: usize,
        axis: usize,
        times: i64,
        over: i64,
    }

    struct FieldName {
        name: String,
        type_code: i32,
    }

    /// What a creator tells TensorRT about itself.
    struct About {
        name: String,
        version: String,
        plugin_namespace: String,
        state_field: String,
        fields: Vec<FieldName>,
    }

    extern "Rust" {
        type Factory;
        fn about(&self) -> About;
        fn name_was_read(&self);
        fn version_was_read(&self);
        unsafe fn create(
            &self,
            name: *const c_char,
            fields: &[CField],
            build: bool,
        ) -> *mut TrtPlugin;
    }

    extern "Rust" {
        type TrtPlugin;
        fn duplicate(&self) -> *mut TrtPlugin;
        fn attach(&self, context: usize) -> *mut TrtPlugin;
        fn state(&self) -> &[u8];
        fn summary(&self) -> *const c_char;
        fn input_count(&self) -> i32;
        fn output_count(&self) -> i32;
        fn output_types(&self, inputs: &[i32], outputs: &mut [i32]) -> bool;
        fn output_dims(&self, inputs: &[RawDesc], count: usize, dims: &mut Vec<OutputDim>) -> bool;
        fn supports_last(&self, types: &[i32], input_count: usize) -> bool;
        fn configure(&mut self, inputs: &[RawDesc], outputs: &[RawDesc]) -> bool;
        unsafe fn enqueue(
            &mut self,
            input_descs: &[RawDesc],
            inputs: &[usize],
            output_descs: &[RawDesc],
            outputs: &[usize],
            stream: usize,
        ) -> bool;
    }

    impl Box<TrtPlugin> {}

    unsafe extern "C++" {
        include!("shim/registry.h");

        type AnyCreator;
        type AnyLogger;
        type AnyRegistry;
        fn new_creator(factory: Box<Factory>) -> *mut AnyCreator;
    }

    unsafe extern "C++" {
        type Abi;
        fn old_abi() -> &'static Abi;
        fn new_abi() -> &'static Abi;
        unsafe fn holds(&self, registry: *mut AnyRegistry, creator: *mut AnyCreator) -> bool;
        unsafe fn add(
            &self,
            registry: *mut AnyRegistry,
            creator: *mut AnyCreator,
            plugin_namespace: *const c_char,
        ) -> bool;
        unsafe fn remove(&self, registry: *mut AnyRegistry, creator: *mut AnyCreator);
        unsafe fn as_legacy(&self, creator: *mut AnyCreator, state_field: &str) -> *mut AnyCreator;
        unsafe fn log(&self, logger: *mut AnyLogger, severity: i32, message: *const c_char);
    }
}
