//! One call of one plugin: its fields, and every rank's inputs.

use std::fmt;

use mdtrt_comm::{Collective, DataType, ReduceOp};
use mdtrt_plugins::{Phase, Plugin, TensorDesc};

use crate::numbers::{float, mix, narrow, pack, pick, widen};
use crate::plugin_support::{restore, try_named};

pub const SUM: Collective = Collective::SUM;

/// Every collective but the norm, with every reduce operation.
pub fn collectives(root: u32) -> Vec<Collective> {
    use Collective::*;
    let reducing =
        ReduceOp::ALL.map(|op| [AllReduce(op), ReduceScatter(op), ReduceToRoot(op, root)]);
    let moving = [AllGather, AllToAll, Broadcast(root), GatherToRoot(root), ScatterFromRoot(root)];
    [reducing.as_flattened(), &moving].concat()
}

#[derive(Clone, Debug)]
pub struct Case {
    pub collective: Collective,
    pub dtype: DataType,
    /// The shape of one member's piece.
    pub dims: Vec<usize>,
    pub axis: isize,
    pub concat_axis: Option<isize>,
    pub group: Vec<u32>,
    pub tag: u32,
    pub model: u32,
    /// Whether it has the input `after` and a token.
    pub is_chained: bool,
    pub channel: u32,
    /// Whether each tensor of each rank has an alignment of its own.
    pub is_skewed: bool,
    pub data: Data,
    pub seed: u64,
    /// Where the inputs start within the seed's endless data.
    pub first: usize,
    pub has_norm: bool,
    pub norm: Norm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Data {
    Random,
    /// Floats whose sums and products are exact in any order and precision.
    Exact,
    /// Every 16-bit pattern, in another order on each rank.
    Patterns,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Norm {
    pub is_layer_norm: bool,
    pub has_bias: bool,
    pub has_shift: bool,
    pub has_gate: bool,
    /// Of the weight, the shift and the gate, those that have a row for each batch entry.
    pub per_batch: [bool; 3],
    /// Whether the shift and the gate are fp32.
    pub wide_modulation: bool,
    /// Added to each residual.
    pub mean: f32,
    pub weight_offset: f32,
    pub wide_weight: bool,
    /// Some residuals have squares beyond fp16, and some blocks of weights are tiny or zero.
    pub outliers: bool,
    /// Whether all ranks have one residual and one bias.
    pub same_residual: bool,
    /// Replaces [`EPSILON`], in calls that are not checked.
    pub epsilon: Option<f32>,
    /// The type of y, and the scale.
    pub quant: Option<(DataType, f32)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Parameter {
    Weight,
    Shift,
    Gate,
}

pub const EPSILON: f32 = 0.25;

pub fn desc(dtype: DataType, dims: &[usize]) -> TensorDesc {
    let dims: Vec<_> = dims.iter().map(|&dim| dim as i64).collect();
    TensorDesc::new(dtype as i32, &dims).unwrap()
}

impl Case {
    pub fn new(collective: Collective, dtype: DataType, dims: &[usize], group: &[u32]) -> Self {
        Self {
            collective,
            dtype,
            dims: dims.into(),
            axis: 0,
            concat_axis: None,
            group: group.into(),
            tag: 0,
            model: 0,
            is_chained: false,
            channel: 0,
            is_skewed: false,
            data: Data::Random,
            seed: 0,
            first: 0,
            has_norm: false,
            norm: Norm::default(),
        }
    }

    /// A sum of `length` floats, which is exact on every transport.
    pub fn sum(length: usize, group: &[u32]) -> Self {
        Self { data: Data::Exact, ..Self::new(SUM, DataType::Fp32, &[length], group) }
    }

    pub fn with_norm(dtype: DataType, dims: &[usize], group: &[u32]) -> Self {
        Self { has_norm: true, ..Self::new(SUM, dtype, dims, group) }
    }

    /// The fused norm, exact likewise.
    pub fn norm(rows: usize, hidden: usize, group: &[u32]) -> Self {
        let case = Self::with_norm(DataType::Bf16, &[rows, hidden], group);
        Self { data: Data::Exact, ..case }
    }

    pub fn name(&self) -> &'static str {
        match (self.has_norm, self.norm.is_layer_norm) {
            (true, true) => "AllReduceLayerNorm",
            (true, false) => "AllReduceRmsNorm",
            (false, _) => self.collective.name(),
        }
    }

    pub fn has_axis(&self) -> bool {
        self.collective.splits_input() || self.collective.joins_output()
    }

    pub fn axis_index(&self) -> usize {
        self.axis.rem_euclid(self.dims.len() as isize) as usize
    }

    /// The layer as an engine restores it. Its state is the same on every rank and transport.
    pub fn layer(&self, world_size: u32) -> Plugin {
        restore(self.name(), self.context(world_size).state()).unwrap()
    }

    /// A plugin on the channel of a first context, however many others there are.
    pub fn context(&self, world_size: u32) -> Plugin {
        self.context_of(self.name(), &self.own_fields(), world_size)
    }

    /// The same for any plugin, given its `own` fields.
    pub fn context_of(&self, name: &str, own: &str, world_size: u32) -> Plugin {
        let (Self { tag, model, channel, .. }, chained) = (self, u8::from(self.is_chained));
        let group = format!("{:?}", self.group).replace(['[', ' ', ']'], "");
        let text = format!(
            "{name} world_size={world_size} group={group} tag={tag} model={model} \
             channel={channel} has_after={chained} has_token={chained} {own}"
        );
        try_named("layer", &text, Phase::Runtime).unwrap().attach()
    }

    pub fn own_fields(&self) -> String {
        let (Self { collective, axis, norm, .. }, mut text) = (self, String::new());
        if self.has_norm {
            let quant = match norm.quant {
                None => "none",
                Some((DataType::Fp8, _)) => "fp8",
                Some(_) => "nvfp4",
            };
            let epsilon = norm.epsilon.unwrap_or(EPSILON);
            let (offset, bias) = (norm.weight_offset, u8::from(norm.has_bias));
            text +=
                &format!(" epsilon={epsilon} weight_offset={offset} has_bias={bias} quant={quant}");
            text.extend(norm.has_shift.then_some(" has_shift=1"));
            text.extend(norm.has_gate.then_some(" has_gate=1"));
        } else {
            text.extend(collective.reduce_op().map(|op| format!(" reduce_op={op}")));
            text.extend(collective.root().map(|root| format!(" root={root}")));
            text.extend(self.has_axis().then(|| format!(" axis={axis}")));
            text.extend(self.concat_axis.map(|axis| format!(" concat_axis={axis}")));
        }
        text
    }

    /// The bits of one element of a rank's x.
    pub fn x(&self, rank: u32, index: usize) -> u64 {
        let index = (self.first + index) as u64;
        let bits = mix(self.seed << 8 | u64::from(rank), index);
        let computes = self.dtype.is_float() && self.collective.reduce_op().is_some();
        match self.data {
            Data::Random if computes => narrow(self.dtype, float(bits)),
            Data::Exact if computes => {
                narrow(self.dtype, pick(&[-2.0, -1.0, -0.5, -0.25, 0.25, 0.5, 1.0, 2.0], bits))
            }
            // The same in the high half, which decides what kind of number a float is.
            Data::Patterns if self.dtype == DataType::Fp32 => {
                (((index * u64::from(2 * rank + 1)) & 0xffff) << 16)
                    | ((index >> 16 & 1) * u64::from(rank))
            }
            // Odd factors, and a shift in each round, bring every pattern to every place in a word.
            Data::Patterns => ((index + (index >> 16)) * u64::from(2 * rank + 1)) & 0xffff,
            _ => bits,
        }
    }

    pub fn inputs(&self, rank: u32) -> Vec<(TensorDesc, Vec<u8>)> {
        let tensor = |dtype, dims: &[usize], element: &dyn Fn(usize) -> u64| {
            (desc(dtype, dims), pack(dtype, (0..dims.iter().product()).map(element)))
        };
        let (dtype, mut dims) = (self.dtype, self.dims.clone());
        if self.collective.splits_input() {
            dims[self.axis_index()] *= self.group.len();
        }
        let mut inputs = vec![tensor(dtype, &dims, &|index| self.x(rank, index))];
        if self.has_norm {
            let row = &dims[dims.len() - 1..];
            let parameter = |which: Parameter| {
                let by_batch = [dims[0], 1, row[0]];
                let shape = if self.norm.per_batch[which as usize] { &by_batch } else { row };
                tensor(self.type_of(which), shape, &|index| self.stored(which, index))
            };
            inputs.push(tensor(dtype, &dims, &|index| self.residual(rank, index)));
            inputs.push(parameter(Parameter::Weight));
            inputs.extend(self.norm.has_shift.then(|| parameter(Parameter::Shift)));
            inputs
                .extend(self.norm.has_bias.then(|| tensor(dtype, row, &|it| self.bias(rank, it))));
            inputs.extend(self.norm.has_gate.then(|| parameter(Parameter::Gate)));
            let scale = |scale: f32| tensor(DataType::Fp32, &[], &|_| scale.to_bits().into());
            inputs.extend(self.norm.quant.map(|(_, value)| scale(value)));
        }
        inputs.extend(self.is_chained.then(|| tensor(DataType::Int8, &[3], &|_| 1)));
        inputs
    }

    fn noise(&self, stream: u32, index: usize) -> f32 {
        float(mix(self.seed << 8 | u64::from(stream), index as u64))
    }

    pub fn residual(&self, rank: u32, index: usize) -> u64 {
        let (stream, index) = (16 + rank * u32::from(!self.norm.same_residual), self.first + index);
        let gain = if self.norm.outliers && index % 61 == 7 { 2000.0 } else { 1.0 };
        narrow(self.dtype, self.norm.mean + gain * self.noise(stream, index))
    }

    fn type_of(&self, which: Parameter) -> DataType {
        let Norm { wide_weight, wide_modulation, .. } = self.norm;
        let is_wide = if which == Parameter::Weight { wide_weight } else { wide_modulation };
        if is_wide { DataType::Fp32 } else { self.dtype }
    }

    fn stored(&self, which: Parameter, index: usize) -> u64 {
        let has_outliers = self.norm.outliers && which != Parameter::Gate;
        let gain = if has_outliers { [1.0, 0.0, 1e-3, 40.0][index / 16 % 4] } else { 1.0 };
        narrow(self.type_of(which), gain * self.noise(32 + which as u32, index))
    }

    /// The value that goes with the element of x at `index`.
    pub fn parameter(&self, which: Parameter, index: usize) -> f32 {
        let hidden = *self.dims.last().unwrap();
        let is_per_batch = self.norm.per_batch[which as usize];
        let batch = if is_per_batch { index / (self.dims[1] * hidden) } else { 0 };
        widen(self.type_of(which), self.stored(which, batch * hidden + index % hidden))
    }

    pub fn bias(&self, rank: u32, column: usize) -> u64 {
        narrow(self.dtype, self.noise(48 + rank * u32::from(!self.norm.same_residual), column))
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?} group {:?}", self.name(), self.dtype, self.dims, self.group)?;
        self.collective.reduce_op().iter().try_for_each(|op| write!(f, " {op}"))?;
        self.collective.root().iter().try_for_each(|root| write!(f, " root {root}"))?;
        if self.has_axis() {
            write!(f, " axis {} to {:?}", self.axis, self.concat_axis)?;
        } else if self.has_norm {
            write!(f, " {:?}", self.norm)?;
        }
        f.write_str(if self.is_skewed { " unaligned" } else { "" })
    }
}
