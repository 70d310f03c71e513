//! The object behind TensorRT's `IPluginV3` and the C API's `mdtrt_plugin`.

use std::num::NonZeroUsize;
use std::sync::{Arc, Once};

use mdtrt_comm::{Buffer, Call, CallLayout, Channel, DataType, Error, Operand, Result, Shape};
use mdtrt_comm::{Stream, World};

use crate::context::Registration;
use crate::prepared::Prepared;
use crate::signature::{PerTensor, wrong_count};
use crate::{DimRule, LayerSpec, Operation, RawField, Tensor, TensorDesc};

/// Who made a plugin. Its clones and contexts keep its phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A builder. Ranks build alone, so running such a plugin only poisons its outputs.
    Build,
    /// A runtime.
    Runtime,
}

/// One object of a layer. Its errors name the layer.
pub struct Plugin {
    layer: Arc<LayerSpec>,
    phase: Phase,
    world: World,
    registration: Option<Registration>,
    channel: Option<Channel>,
    /// The last inputs and outputs that passed their checks. Most calls repeat them.
    prepared: Prepared,
}

impl Plugin {
    /// A new layer in the thread's current world, from its fields or from its saved state alone.
    pub fn create(
        op: &'static Operation,
        layer_name: &str,
        fields: &[RawField],
        phase: Phase,
    ) -> Result<Self> {
        let layer = Arc::new(LayerSpec::new(op, layer_name, fields)?);
        Ok(Self::new(layer, phase, World::current()))
    }

    fn new(layer: Arc<LayerSpec>, phase: Phase, world: World) -> Self {
        Self {
            layer,
            phase,
            world,
            registration: None,
            channel: None,
            prepared: Prepared::default(),
        }
    }

    /// `IPluginV3::clone`: the same layer, serving no context.
    #[must_use]
    pub fn duplicate(&self) -> Self {
        Self::new(self.layer.clone(), self.phase, self.world.clone())
    }

    /// The layer for a new context in the thread's current world.
    #[must_use]
    pub fn attach(&self) -> Self {
        self.attach_to(None)
    }

    /// `attachToContext`: the same, unless other plugins have been given this `context`.
    #[must_use]
    pub fn attach_to(&self, context: Option<NonZeroUsize>) -> Self {
        let world = World::current();
        if self.phase == Phase::Build {
            return Self { world, ..self.duplicate() };
        }
        let (registration, world) = Registration::new(&self.layer, &world, context);
        Self { world, registration: Some(registration), ..self.duplicate() }
    }

    /// The operation with its fields.
    pub fn layer(&self) -> &LayerSpec {
        &self.layer
    }

    /// The layer's operation.
    pub fn operation(&self) -> &'static Operation {
        self.layer.operation()
    }

    /// What an engine saves.
    pub fn state(&self) -> &[u8] {
        self.layer.state()
    }

    /// The operation and its saved fields, on one line.
    pub fn summary(&self) -> String {
        self.layer.summary()
    }

    /// How many outputs the layer has.
    pub fn output_count(&self) -> usize {
        self.layer.signature.outputs().len()
    }

    /// Checks the inputs' types, and gives the outputs'.
    pub fn output_types(&self, inputs: &[DataType]) -> Result<Vec<DataType>> {
        Ok(self.named(self.layer.signature.output_types(inputs))?.to_vec())
    }

    /// Checks what is known of the inputs' shapes, and gives the rules for each output's.
    pub fn output_dims(&self, inputs: &[Shape]) -> Result<Vec<Vec<DimRule>>> {
        self.named(self.layer.signature.output_dims(inputs))
    }

    /// Checks all that is known of the inputs, and describes the outputs.
    pub fn describe_outputs(&self, inputs: &[TensorDesc]) -> Result<Vec<TensorDesc>> {
        Ok(self.named(self.layer.signature.describe(inputs.iter()))?.1.to_vec())
    }

    /// Queues the collective. The first call waits until the group has met.
    pub fn enqueue(&mut self, inputs: &[Tensor], outputs: &[Tensor], stream: Stream) -> Result<()> {
        let sides = [inputs, outputs];
        let [read, written] = sides.map(|side| side.iter().map(|tensor| &tensor.desc));
        self.prepare(read, written)?;
        let [read, written] = sides.map(|side| PerTensor::from_iter(side.iter().map(|it| it.data)));
        self.enqueue_prepared(&read, &written, stream)
    }

    /// Checks the inputs and outputs of the calls to come, and returns them as [`Self::prepared`].
    pub fn prepare<'a>(
        &mut self,
        inputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
        outputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
    ) -> Result<[&[TensorDesc]; 2]> {
        let layer = &self.layer;
        let check = || {
            lay_out(layer, inputs.clone(), outputs.clone()).map_err(|it| it.within(layer.title()))
        };
        self.prepared.set(layer, inputs.clone(), outputs.clone(), check)?;
        Ok(self.prepared.sides())
    }

    /// The inputs and the outputs that last passed [`Self::prepare`].
    #[inline]
    pub fn prepared(&self) -> Option<[&[TensorDesc]; 2]> {
        self.layout().map(|_| self.prepared.sides())
    }

    /// The call that those make.
    pub fn layout(&self) -> Option<&CallLayout> {
        self.prepared.layout.as_ref()
    }

    /// [`Self::enqueue`] for the prepared tensors. Panics unless each has a buffer.
    pub fn enqueue_prepared(
        &mut self,
        inputs: &[Buffer],
        outputs: &[Buffer],
        stream: Stream,
    ) -> Result<()> {
        let Self { layer, phase, world, registration, channel, prepared } = self;
        let named = |error: Error| error.within(layer.title());
        let layout = prepared.layout.as_ref().expect("prepared tensors");
        let inputs = &inputs[..prepared.sides()[0].len() - layer.signature.unread_inputs.len()];
        let call = Call::new(layout, layer.id, inputs, outputs).map_err(named)?;
        let poison = || {
            let mut all = outputs.iter().zip(prepared.sides()[1]);
            all.try_for_each(|(&buffer, desc)| world.poison(buffer, desc.dtype, stream))
        };
        if *phase == Phase::Build {
            warn_of_running_in_a_builder();
            return poison().map_err(named);
        }
        let channel = match channel {
            Some(channel) if !channel.is_stale() => channel,
            _ => {
                *channel = None;
                let registration =
                    registration.get_or_insert_with(|| Registration::new(layer, world, None).0);
                let met = registration.channel_key().and_then(|key| world.channel(&key, stream));
                // Some hosts drop our status. If poisoning fails too, the first error says more.
                channel.insert(met.inspect_err(|_| drop(poison())).map_err(named)?)
            }
        };
        channel.run(&call, stream).map_err(named)
    }

    /// The world that it runs in, unless it is a builder's.
    pub fn world(&self) -> Option<&World> {
        (self.phase == Phase::Runtime).then_some(&self.world)
    }

    fn named<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.within(self.layer.title()))
    }
}

fn lay_out<'a>(
    layer: &LayerSpec,
    inputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
    outputs: impl ExactSizeIterator<Item = &'a TensorDesc>,
) -> Result<CallLayout> {
    let signature = &layer.signature;
    let (desc, expected) = signature.describe(inputs.clone())?;
    let names = signature.outputs().map(Operand::name);
    if outputs.len() != expected.len() {
        return Err(wrong_count("outputs", outputs.len(), &Vec::from_iter(names)));
    }
    for ((given, expected), name) in outputs.zip(&expected).zip(names) {
        if given != expected {
            return Err(Error::invalid(format!("output {name} is {given}; make it {expected}")));
        }
    }
    inputs.clone().try_for_each(|input| input.bytes().map(drop))?;
    CallLayout::new(&desc, layer.group())
}

#[cold]
fn warn_of_running_in_a_builder() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        log::warn!(
            "a builder ran one of mdtrt's plugins, which there gives NaN and talks to no other rank. \
             That is harmless while it times tactics. But to run an engine, serialise it and \
             deserialise it with a runtime, and calibrate INT8 on the unsplit model"
        );
    });
}
