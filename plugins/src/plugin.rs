//! The object behind TensorRT's `IPluginV3` and the C API's `mdtrt_plugin`.

use std::sync::Arc;

use arrayvec::ArrayVec;
use mdtrt_comm::{Buffer, Channel, DataType, Error, Result, Stream, World};

use crate::context::Registration;
use crate::operations::PerTensor;
use crate::tensor::{MAX_DIMS, Operand};
use crate::{DimRule, Layer, Operation, RawField, Shape, Tensor, TensorDesc};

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
    layer: Arc<Layer>,
    phase: Phase,
    world: World,
    registration: Option<Registration>,
    channel: Option<Channel>,
    /// The last inputs and outputs that passed their checks. Most calls repeat them.
    prepared: Option<[PerTensor<TensorDesc>; 2]>,
}

impl Plugin {
    /// A new layer in the thread's current world, from its fields or from its saved state alone.
    pub fn create(
        op: &'static Operation,
        layer_name: &str,
        fields: &[RawField],
        phase: Phase,
    ) -> Result<Self> {
        let layer = Arc::new(Layer::new(op, layer_name, fields)?);
        Ok(Self::new(layer, phase, World::current()))
    }

    fn new(layer: Arc<Layer>, phase: Phase, world: World) -> Self {
        Self { layer, phase, world, registration: None, channel: None, prepared: None }
    }

    /// `IPluginV3::clone`: the same layer, serving no context.
    #[must_use]
    pub fn duplicate(&self) -> Self {
        Self::new(self.layer.clone(), self.phase, self.world.clone())
    }

    /// `attachToContext`: the layer for a new context in the thread's current world.
    #[must_use]
    pub fn attach(&self) -> Self {
        let world = World::current();
        let registration =
            (self.phase == Phase::Runtime).then(|| Registration::new(&self.layer, &world));
        Self { world, registration, ..self.duplicate() }
    }

    /// The layer's operation.
    pub fn operation(&self) -> &'static Operation {
        self.layer.operation()
    }

    /// What an engine saves.
    pub fn state(&self) -> &[u8] {
        self.layer.state()
    }

    /// The operation and every field, on one line.
    pub fn summary(&self) -> String {
        self.layer.summary()
    }

    /// How many outputs the layer has.
    pub fn output_count(&self) -> usize {
        self.layer.signature.output_names().len()
    }

    /// Checks the inputs' types, and gives the outputs'.
    pub fn output_types(&self, inputs: &[DataType]) -> Result<Vec<DataType>> {
        self.named(self.check_input_count(inputs.len()))?;
        Ok(self.named(self.layer.signature.output_types(inputs))?.to_vec())
    }

    /// Checks what is known of the inputs' shapes, and gives the rules for each output's.
    pub fn output_dims(&self, inputs: &[Shape]) -> Result<Vec<Vec<DimRule>>> {
        self.named(self.check_input_count(inputs.len()))?;
        let (signature, shapes) = (&self.layer.signature, PerTensor::from_iter(inputs));
        self.named(signature.check_shapes(&shapes))?;
        Ok((0..self.output_count()).map(|n| signature.output_dims(n, &shapes).to_vec()).collect())
    }

    /// Checks all that is known of the inputs, and describes the outputs.
    pub fn describe_outputs(&self, inputs: &[TensorDesc]) -> Result<Vec<TensorDesc>> {
        Ok(self.named(self.describe(inputs.iter()))?.to_vec())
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
        self.named(self.check_tensors(inputs.clone(), outputs.clone()))?;
        let [read, written] = self.prepared.get_or_insert_default();
        read.clear();
        read.extend(inputs.copied());
        written.clear();
        written.extend(outputs.copied());
        Ok([read, written])
    }

    /// The inputs and the outputs that last passed [`Self::prepare`].
    #[inline]
    pub fn prepared(&self) -> Option<[&[TensorDesc]; 2]> {
        self.prepared.as_ref().map(|[inputs, outputs]| [&inputs[..], outputs])
    }

    /// [`Self::enqueue`] for the prepared tensors. Panics unless each has a buffer.
    pub fn enqueue_prepared(
        &mut self,
        inputs: &[Buffer],
        outputs: &[Buffer],
        stream: Stream,
    ) -> Result<()> {
        let result = self.run(inputs, outputs, stream);
        self.named(result)
    }

    fn run(&mut self, inputs: &[Buffer], outputs: &[Buffer], stream: Stream) -> Result<()> {
        let Self { layer, phase, world, registration, channel, prepared } = self;
        let [read, written] = prepared.as_ref().expect("prepared tensors");
        let (inputs, outputs) = (&operands(read, inputs), &operands(written, outputs));
        if *phase == Phase::Build {
            return poison(world, outputs, stream);
        }
        let channel = match channel {
            Some(channel) if !channel.is_stale() => channel,
            _ => {
                *channel = None;
                let registration =
                    registration.get_or_insert_with(|| Registration::new(layer, world));
                let met = registration.channel_key().and_then(|key| world.channel(&key, stream));
                // Some hosts drop our status. If poisoning fails too, the first error says more.
                channel.insert(met.inspect_err(|_| drop(poison(world, outputs, stream)))?)
            }
        };
        let call = layer.signature.call(layer.group(), layer.tag, inputs, outputs);
        match layer.signature.gemm(inputs) {
            Some(gemm) => channel.run_gemm(&gemm, &call, stream),
            None => channel.run(&call, stream),
        }
    }

    fn describe<'a>(
        &self,
        inputs: impl ExactSizeIterator<Item = &'a TensorDesc>,
    ) -> Result<PerTensor<TensorDesc>> {
        self.check_input_count(inputs.len())?;
        let signature = &self.layer.signature;
        let (types, shapes): (PerTensor<_>, PerTensor<_>) =
            inputs.map(|desc| (desc.dtype, &desc.shape)).unzip();
        let output_types = signature.output_types(&types)?;
        signature.check_shapes(&shapes)?;
        let mut outputs = PerTensor::new();
        for (output, &dtype) in output_types.iter().enumerate() {
            let rules = signature.output_dims(output, &shapes);
            let dims: ArrayVec<_, MAX_DIMS> = rules.iter().map(|it| it.apply(&shapes)).collect();
            outputs.push(TensorDesc { dtype, shape: Shape::new(&dims)? });
        }
        Ok(outputs)
    }

    fn check_tensors<'a>(
        &self,
        mut inputs: impl ExactSizeIterator<Item = &'a TensorDesc> + Clone,
        outputs: impl ExactSizeIterator<Item = &'a TensorDesc>,
    ) -> Result<()> {
        let expected = self.describe(inputs.clone())?;
        let names = self.layer.signature.output_names();
        check_count("outputs", outputs.len(), names)?;
        for ((given, expected), name) in outputs.zip(&expected).zip(names) {
            if given != expected {
                return Err(Error::invalid(format!(
                    "output {name} is {given}; make it {expected}"
                )));
            }
        }
        inputs.try_for_each(|input| input.bytes().map(drop))
    }

    fn check_input_count(&self, count: usize) -> Result<()> {
        check_count("inputs", count, self.layer.signature.input_names(count))
    }

    fn named<T>(&self, result: Result<T>) -> Result<T> {
        result.map_err(|error| error.within(self.layer.title()))
    }
}

fn check_count(side: &str, count: usize, names: &[&str]) -> Result<()> {
    if count == names.len() {
        return Ok(());
    }
    let (wanted, names) = (names.len(), names.join(", "));
    Err(Error::invalid(format!(
        "the number of {side} is {count}; with these fields, give it {wanted}: {names}"
    )))
}

#[inline(always)]
fn operands<'a>(descs: &'a [TensorDesc], buffers: &[Buffer<'a>]) -> PerTensor<Operand<'a>> {
    assert_eq!(descs.len(), buffers.len(), "a buffer for each prepared tensor");
    descs.iter().zip(buffers).map(|(desc, &data)| Operand { desc, data }).collect()
}

fn poison(world: &World, outputs: &[Operand], stream: Stream) -> Result<()> {
    outputs.iter().try_for_each(|output| world.poison(output.data, output.desc.dtype, stream))
}
