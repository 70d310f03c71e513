//! `mdtrt_plugin_*`.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};

use mdtrt_comm::{Result, Shape};
use mdtrt_plugins::{Phase, Plugin};
use serde_json::json;

use super::{Out, Status, create, required, status};
use crate::bridge::CField;
use crate::first_copy::forward;
use crate::guard;
use crate::raw;
use crate::tensors::{self, Unchecked};

/// `mdtrt_tensor`.
#[repr(C)]
struct CTensor {
    data: *const c_void,
    type_code: i32,
    dim_count: i32,
    dims: [i64; 8],
}

impl CTensor {
    fn desc(&self) -> Unchecked<'_> {
        Unchecked { type_code: self.type_code, dim_count: self.dim_count, dims: &self.dims }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mdtrt_plugin_create(
    operation: *const c_char,
    layer_name: *const c_char,
    fields: *const CField,
    field_count: i32,
    plugin: Out<Option<Box<Plugin>>>,
) -> Status {
    forward!(mdtrt_plugin_create(operation, layer_name, fields, field_count, plugin));
    create(plugin, "plugin", || {
        // SAFETY: as the header requires of the caller.
        let (operation, layer_name, fields) = unsafe {
            (
                required(raw::optional_text(operation, "operation")?, "operation")?,
                raw::layer_name(layer_name),
                raw::fields(raw::array(fields, field_count, "fields")?)?,
            )
        };
        let operation = mdtrt_plugins::operation(operation)?;
        Ok(Plugin::create(operation, &layer_name, &fields, Phase::Runtime)?.attach())
    })
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_plugin_attach(
    plugin: Option<&Plugin>,
    attached: Out<Option<Box<Plugin>>>,
) -> Status {
    forward!(mdtrt_plugin_attach(plugin, attached));
    create(attached, "attached", || Ok(required(plugin, "plugin")?.attach()))
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_plugin_state(
    plugin: Option<&Plugin>,
    data: Out<*const u8>,
    size: Out<usize>,
) -> Status {
    forward!(mdtrt_plugin_state(plugin, data, size));
    status(|| {
        let state = required(plugin, "plugin")?.state();
        required(data, "data")?.write(state.as_ptr());
        required(size, "size")?.write(state.len());
        Ok(())
    })
}

/// Hands out text that lives until the thread's next such answer.
fn answer(out: Out<*const c_char>, json: serde_json::Value) -> Result<()> {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    let out = required(out, "json")?;
    LAST.set(raw::c_string(json));
    out.write(LAST.with_borrow(|text| text.as_ptr()));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_plugin_fields(plugin: Option<&Plugin>, json: Out<*const c_char>) -> Status {
    forward!(mdtrt_plugin_fields(plugin, json));
    status(|| {
        let fields = required(plugin, "plugin")?.layer().fields();
        answer(json, fields.map(|(name, value)| (name, json!(value))).collect())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mdtrt_plugin_output_dims(
    plugin: Option<&Plugin>,
    inputs: *const CTensor,
    input_count: i32,
    json: Out<*const c_char>,
) -> Status {
    forward!(mdtrt_plugin_output_dims(plugin, inputs, input_count, json));
    status(|| {
        // SAFETY: as the header requires of the caller.
        let inputs = unsafe { raw::array(inputs, input_count, "inputs") }?.iter();
        let shapes = inputs.map(|it| Shape::new(it.desc().used_dims()?));
        let shapes = shapes.collect::<Result<Vec<_>>>()?;
        answer(json, json!(required(plugin, "plugin")?.output_dims(&shapes)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_plugin_output_count(plugin: Option<&Plugin>, count: Out<i32>) -> Status {
    forward!(mdtrt_plugin_output_count(plugin, count));
    status(|| {
        required(count, "count")?.write(required(plugin, "plugin")?.output_count() as i32);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mdtrt_plugin_describe_outputs(
    plugin: Option<&Plugin>,
    inputs: *const CTensor,
    input_count: i32,
    outputs: *mut CTensor,
    output_count: i32,
) -> Status {
    forward!(mdtrt_plugin_describe_outputs(plugin, inputs, input_count, outputs, output_count));
    status(|| {
        let plugin = required(plugin, "plugin")?;
        // SAFETY: as the header requires of the caller.
        let inputs = unsafe { raw::array(inputs, input_count, "inputs") }?;
        let inputs = inputs.iter().map(|it| it.desc().check()).collect::<Result<Vec<_>>>()?;
        let descs = plugin.describe_outputs(&inputs)?;
        raw::check_output_count(raw::length(outputs, output_count, "outputs")?, descs.len())?;
        for (index, desc) in descs.iter().enumerate() {
            let (shape, mut dims) = (desc.shape.dims(), [0; 8]);
            dims[..shape.len()].copy_from_slice(shape);
            // SAFETY: within the caller's array. It may be uninitialised, so it is only written.
            unsafe {
                let output = outputs.add(index);
                (*output).type_code = desc.dtype as i32;
                (*output).dim_count = shape.len() as i32;
                (*output).dims = dims;
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mdtrt_plugin_enqueue(
    plugin: Option<&mut Plugin>,
    inputs: *const CTensor,
    input_count: i32,
    outputs: *const CTensor,
    output_count: i32,
    stream: *mut c_void,
) -> Status {
    forward!(mdtrt_plugin_enqueue(plugin, inputs, input_count, outputs, output_count, stream));
    status(|| {
        let plugin = required(plugin, "plugin")?;
        // SAFETY: as the header requires of the caller.
        unsafe {
            let inputs = raw::array(inputs, input_count, "inputs")?.iter();
            let outputs = raw::array(outputs, output_count, "outputs")?.iter();
            let [inputs, outputs] = [inputs, outputs].map(|all| all.map(|it| (it.desc(), it.data)));
            tensors::enqueue(plugin, inputs, outputs, stream)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn mdtrt_plugin_destroy(plugin: Option<Box<Plugin>>) {
    forward!(mdtrt_plugin_destroy(plugin));
    guard::logged(None, || {
        drop(plugin);
        Ok(())
    });
}
