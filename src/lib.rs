//! The edge of libmdtrt.so: what it exports, and how it joins TensorRT.
//!
//! TensorRT calls the C++ shim, which calls [`factory`] and [`trt_plugin`] through [`bridge`]. Other
//! programs call [`capi`]. Both ways pass through [`guard`], so no panic leaves the library.

mod bridge;
mod capi;
mod factory;
mod first_copy;
mod guard;
mod logging;
mod raw;
mod tensorrt;
mod tensors;
mod trt_plugin;

/// Runs when the library is opened, which is all that `trtexec --staticPlugins` and Polygraphy do.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    guard::logged(None, logging::install);
    if first_copy::is_another() {
        // The first copy may not have seen this TensorRT. Having none is no error at this point.
        capi::mdtrt_register();
    } else {
        guard::logged(None, tensorrt::register_at_load);
    }
}
