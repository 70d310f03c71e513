//! The Rust half of a TensorRT plugin object. A method that fails logs why, and returns false or
//! null.

use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::num::NonZeroUsize;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use mdtrt_comm::{DataType, Error, ErrorKind, Result, Shape, World, lock};
use mdtrt_plugins::{DimRule, Plugin, TensorDesc};

use crate::bridge::{OutputDim, RawDesc};
use crate::guard;
use crate::raw;
use crate::tensorrt::Library;
use crate::tensors::{self, Unchecked};

/// See `mdtrt_continue_after_errors`.
pub static CONTINUES_AFTER_ERRORS: AtomicBool = AtomicBool::new(false);

pub struct TrtPlugin {
    plugin: ManuallyDrop<Plugin>,
    caller: Option<Library>,
    summary: CString,
    /// The inputs' types in the network. Empty until TensorRT has asked for the outputs'.
    network_types: Mutex<Vec<i32>>,
    /// `enqueue` is not told this, so it is kept from `onShapeChange`.
    input_count: usize,
    is_configured: bool,
}

impl Drop for TrtPlugin {
    /// The last plugin of a world closes its channels, and cxx would abort if that panicked.
    fn drop(&mut self) {
        // SAFETY: nothing uses the plugin after this.
        let plugin = unsafe { ManuallyDrop::take(&mut self.plugin) };
        guard::logged(None, move || {
            // A program that only replays graphs may end before the watcher has seen their last
            // fault, and the launcher's world is never dropped. Looking logs and records it.
            let _ = plugin.world().map(World::check);
            drop(plugin);
            Ok(())
        });
    }
}

impl TrtPlugin {
    pub fn new(plugin: Plugin, caller: Option<Library>) -> Self {
        let summary = raw::c_string(plugin.summary());
        let plugin = ManuallyDrop::new(plugin);
        let network_types = Mutex::default();
        Self { plugin, caller, summary, network_types, input_count: 0, is_configured: false }
    }

    /// Hands the layer that `make` returns over to C++.
    pub fn boxed(caller: Option<Library>, make: impl FnOnce() -> Result<Self>) -> *mut Self {
        guard::logged(caller, make).map_or(ptr::null_mut(), |layer| Box::into_raw(Box::new(layer)))
    }

    pub fn duplicate(&self) -> *mut Self {
        self.copy(Plugin::duplicate)
    }

    pub fn attach(&self, context: usize) -> *mut Self {
        self.copy(|plugin| plugin.attach_to(NonZeroUsize::new(context)))
    }

    pub fn state(&self) -> &[u8] {
        self.plugin.state()
    }

    pub fn summary(&self) -> *const c_char {
        self.summary.as_ptr()
    }

    pub fn input_count(&self) -> i32 {
        self.input_count as i32
    }

    pub fn output_count(&self) -> i32 {
        self.plugin.output_count() as i32
    }

    pub fn output_types(&self, inputs: &[i32], outputs: &mut [i32]) -> bool {
        succeeds(self.caller, || {
            let types = self.types_after(inputs)?;
            raw::check_output_count(outputs.len(), types.len())?;
            outputs.iter_mut().zip(types).for_each(|(code, dtype)| *code = dtype as i32);
            *self.network_types() = inputs.to_vec();
            Ok(())
        })
    }

    pub fn output_dims(&self, inputs: &[RawDesc], count: usize, dims: &mut Vec<OutputDim>) -> bool {
        succeeds(self.caller, || {
            let shape = |input| Shape::new(unchecked(input).used_dims()?);
            let shapes = inputs.iter().map(shape).collect::<Result<Vec<_>>>()?;
            let outputs = self.plugin.output_dims(&shapes)?;
            raw::check_output_count(count, outputs.len())?;
            for (output, rules) in outputs.into_iter().enumerate() {
                dims.extend(rules.into_iter().map(|DimRule { input, axis, times, over }| {
                    let (is_constant, input) = (input.is_none(), input.unwrap_or(0));
                    OutputDim { output, is_constant, input, axis, times, over }
                }));
            }
            Ok(())
        })
    }

    /// Whether the last of `types`, which lists inputs and then outputs, may follow the others.
    ///
    /// A weakly typed builder offers many types and keeps the fastest, which could differ between
    /// ranks or be int8 for floats. So only the network's own types are accepted.
    pub fn supports_last(&self, types: &[i32], input_count: usize) -> bool {
        let supported = guard::logged(self.caller, || {
            let (position, offered) = (types.len() - 1, types[types.len() - 1]);
            Ok(match position.checked_sub(input_count) {
                None => self.network_types().get(position).is_none_or(|own| *own == offered),
                Some(output) => self.types_after(&types[..input_count])?[output] as i32 == offered,
            })
        });
        supported == Some(true)
    }

    /// Checks what is known of the tensors, while building and when shapes change.
    pub fn configure(&mut self, inputs: &[RawDesc], outputs: &[RawDesc]) -> bool {
        (self.input_count, self.is_configured) = (inputs.len(), true);
        // If TensorRT is to go on, `enqueue` finds the same fault and has outputs to poison.
        self.recorded(|this| this.check_tensors(inputs, outputs), |_| Ok(()))
    }

    /// # Safety
    /// The addresses and the stream are valid as `IPluginV3OneRuntime::enqueue` requires.
    pub unsafe fn enqueue(
        &mut self,
        input_descs: &[RawDesc],
        inputs: &[usize],
        output_descs: &[RawDesc],
        outputs: &[usize],
        stream: usize,
    ) -> bool {
        let pair = |(desc, address): (_, &usize)| (unchecked(desc), *address as *const c_void);
        let inputs = input_descs.iter().zip(inputs).map(pair);
        let (outputs, stream) = (output_descs.iter().zip(outputs).map(pair), stream as *mut c_void);
        let run = |this: &mut Self| match this.is_configured {
            // SAFETY: as the caller promises.
            true => unsafe { tensors::enqueue(&mut this.plugin, inputs, outputs.clone(), stream) },
            false => Err(this.named(Error::invalid("enqueue was called before onShapeChange"))),
        };
        // SAFETY: as above.
        self.recorded(run, |world| unsafe { tensors::poison(world, outputs.clone(), stream) })
    }

    fn check_tensors(&mut self, inputs: &[RawDesc], outputs: &[RawDesc]) -> Result<()> {
        // Where all is known and right, this spares `enqueue` the same checks.
        let [read, written] = [inputs, outputs].map(|side| side.iter().map(unchecked));
        if tensors::prepare(&mut self.plugin, read, written).is_ok() {
            return Ok(());
        }
        let inputs = inputs.iter().map(|it| unchecked(it).check()).collect::<Result<Vec<_>>>();
        let due = self.plugin.describe_outputs(&inputs.map_err(|error| self.named(error))?)?;
        raw::check_output_count(outputs.len(), due.len())?;
        for (index, (given, due)) in outputs.iter().zip(due).enumerate() {
            let (given, due) = (self.dtype(given.type_code)?, due.dtype);
            if given != due {
                let text = format!("output {index} is {given}, but these inputs give {due}");
                return Err(self.named(Error::invalid(text)));
            }
        }
        Ok(())
    }

    /// Runs a step of an engine. Some hosts drop its status, so the world keeps a failure for
    /// `mdtrt_check`. Where the engine must run on, `poison` takes the step's place.
    fn recorded(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<()>,
        poison: impl FnOnce(&World) -> Result<()>,
    ) -> bool {
        succeeds(self.caller, || {
            let Err(error) = guard::caught(|| step(self)) else { return Ok(()) };
            let Some(world) = self.plugin.world() else { return Err(error) };
            // This rank's next call would meet the call that the others are still waiting in.
            if error.kind() != ErrorKind::GroupFailed {
                world.abort(&error);
            }
            let continues = CONTINUES_AFTER_ERRORS.load(Ordering::Relaxed);
            if continues && poison(world).is_ok() { Ok(()) } else { Err(error) }
        })
    }

    fn copy(&self, copy_plugin: impl FnOnce(&Plugin) -> Plugin) -> *mut Self {
        Self::boxed(self.caller, || {
            Ok(Self {
                plugin: ManuallyDrop::new(copy_plugin(&self.plugin)),
                summary: self.summary.clone(),
                network_types: Mutex::new(self.network_types().clone()),
                ..*self
            })
        })
    }

    fn network_types(&self) -> MutexGuard<'_, Vec<i32>> {
        lock(&self.network_types)
    }

    fn types_after(&self, inputs: &[i32]) -> Result<Vec<DataType>> {
        let inputs = inputs.iter().map(|code| self.dtype(*code)).collect::<Result<Vec<_>>>()?;
        self.plugin.output_types(&inputs)
    }

    fn dtype(&self, code: i32) -> Result<DataType> {
        Ok(TensorDesc::new(code, &[]).map_err(|error| self.named(error))?.dtype)
    }

    /// For errors that do not come from the plugin, which names itself.
    fn named(&self, error: Error) -> Error {
        error.within(self.plugin.operation().name())
    }
}

fn succeeds(caller: Option<Library>, call: impl FnOnce() -> Result<()>) -> bool {
    guard::logged(caller, call).is_some()
}

fn unchecked(desc: &RawDesc) -> Unchecked<'_> {
    Unchecked { type_code: desc.type_code, dim_count: desc.dim_count, dims: &desc.dims }
}
