//! A sum over the group, then bias, residual, RMSNorm over the last axis and quantisation.

use mdtrt_comm::{Call, Collective, DataType, Error, Group, Norm, Quant, Result};

use super::{DimRules, Operation, PerTensor, Signature, like_first};
use crate::field::{Absent, FieldSpec, Fields, Kind, Value};
use crate::tensor::{Operand, Shape, elements, may_equal};

pub(super) static OPERATION: Operation = Operation {
    name: "AllReduceRmsNorm",
    own_fields: &[&EPSILON, &WEIGHT_OFFSET, &HAS_BIAS, &QUANT],
    signature: |fields| Box::new(RmsNorm::new(fields)),
};

pub(super) static EPSILON: FieldSpec =
    FieldSpec::new("epsilon", "added to the mean square", Kind::NonNegativeFloat, Absent::Refuse);
pub(super) static WEIGHT_OFFSET: FieldSpec = FieldSpec::new(
    "weight_offset",
    "added to each weight; 1 gives Gemma's norm",
    Kind::Float,
    Absent::Use(Value::Float(0.0)),
);
pub(super) static HAS_BIAS: FieldSpec = FieldSpec::new(
    "has_bias",
    "1 if a bias is given; it is added once, after the sum, and must be equal on all ranks",
    Kind::Integer(0, 1),
    Absent::Use(Value::Integer(0)),
);
pub(super) static QUANT: FieldSpec = FieldSpec::new(
    "quant",
    "how y is stored; all but `none` take the input `scale`",
    Kind::Choice(|| Storage::ALL.map(Storage::name).into()),
    Absent::Use(Value::Choice(Storage::Plain.name())),
);

const BLOCK: i64 = Quant::NVFP4_BLOCK as i64;
const OUTPUTS: [&str; 3] = ["y", "new residual", "block scales"];
const BLOCK_SCALES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Storage {
    Plain,
    Fp8,
    Nvfp4,
}

impl Storage {
    const ALL: [Self; 3] = [Self::Plain, Self::Fp8, Self::Nvfp4];

    const fn name(self) -> &'static str {
        ["none", "fp8", "nvfp4"][self as usize]
    }
}

#[derive(Debug)]
struct RmsNorm {
    epsilon: f32,
    weight_offset: f32,
    has_bias: bool,
    storage: Storage,
    input_names: Vec<&'static str>,
}

/// Something about each input, by name.
struct Inputs<'a, T> {
    x: &'a T,
    residual: &'a T,
    weight: &'a T,
    bias: Option<&'a T>,
    scale: Option<&'a T>,
}

impl RmsNorm {
    fn new(fields: &Fields) -> Self {
        let has_bias = fields.integer(&HAS_BIAS) == 1;
        let storage = fields.choice(&QUANT, &Storage::ALL, Storage::name);
        let mut input_names = vec!["x", "residual", "weight"];
        input_names.extend(has_bias.then_some("bias"));
        input_names.extend((storage != Storage::Plain).then_some("scale"));
        let (epsilon, weight_offset) = (fields.float(&EPSILON), fields.float(&WEIGHT_OFFSET));
        Self { epsilon, weight_offset, has_bias, storage, input_names }
    }

    fn unpack<'a, T>(&self, inputs: &'a [T]) -> Inputs<'a, T> {
        Inputs {
            x: &inputs[0],
            residual: &inputs[1],
            weight: &inputs[2],
            bias: self.has_bias.then(|| &inputs[3]),
            scale: inputs.get(3 + usize::from(self.has_bias)),
        }
    }
}

impl Signature for RmsNorm {
    fn input_names(&self, _count: usize) -> &[&'static str] {
        &self.input_names
    }

    fn output_names(&self) -> &[&'static str] {
        if self.storage == Storage::Nvfp4 { &OUTPUTS } else { &OUTPUTS[..BLOCK_SCALES] }
    }

    fn output_types(&self, inputs: &[DataType]) -> Result<PerTensor<DataType>> {
        let Inputs { x: &x, residual, weight, bias, scale } = self.unpack(inputs);
        Collective::AllReduceRmsNorm.check_type(x)?;
        check_type("residual", Some(residual), x)?;
        check_type("weight", Some(weight).filter(|&&dtype| dtype != DataType::Fp32), x)?;
        check_type("bias", bias, x)?;
        check_type("scale", scale, DataType::Fp32)?;
        Ok(match self.storage {
            Storage::Plain => PerTensor::from_iter([x, x]),
            Storage::Fp8 => PerTensor::from_iter([DataType::Fp8, x]),
            Storage::Nvfp4 => PerTensor::from_iter([DataType::Fp4, x, DataType::Fp8]),
        })
    }

    fn check_shapes(&self, inputs: &[&Shape]) -> Result<()> {
        let Inputs { x, residual, weight, bias, scale } = self.unpack(inputs);
        let Some(&hidden) = x.dims().last() else {
            return Err(Error::invalid("x is a scalar; reshape it to [..., H] to normalise it"));
        };
        let mut pairs = x.dims().iter().zip(residual.dims());
        if x.dims().len() != residual.dims().len() || !pairs.all(|(&a, &b)| may_equal(a, b)) {
            return Err(Error::invalid(format!(
                "residual has shape {residual:?}; give it the shape of x, {x:?}"
            )));
        }
        check_row("weight", Some(weight), x)?;
        check_row("bias", bias.copied(), x)?;
        check_scale("scale", scale.copied())?;
        if self.storage == Storage::Nvfp4 && hidden > 0 && hidden % BLOCK != 0 {
            return Err(Error::invalid(format!(
                "the last axis of x has length {hidden}, which does not divide into NVFP4's blocks \
                 of {BLOCK}; set `quant` to fp8 or none"
            )));
        }
        Ok(())
    }

    fn output_dims(&self, output: usize, inputs: &[&Shape]) -> DimRules {
        let mut rules = like_first(inputs);
        if let (BLOCK_SCALES, Some(last)) = (output, rules.last_mut()) {
            last.over = BLOCK;
        }
        rules
    }

    fn call<'a>(
        &self,
        group: &'a Group,
        tag: u32,
        inputs: &[Operand<'a>],
        outputs: &[Operand<'a>],
    ) -> Call<'a> {
        let Inputs { x, residual, weight, bias, scale } = self.unpack(inputs);
        let dims = x.desc.shape.dims();
        let (rows, row) = dims.split_at(dims.len() - 1);
        let quant = match (scale.map(|scale| scale.data), outputs.get(BLOCK_SCALES)) {
            (None, _) => Quant::None,
            (Some(scale), None) => Quant::Fp8 { scale },
            (Some(scale), Some(blocks)) => Quant::Nvfp4 { scale, block_scales: blocks.data },
        };
        Call {
            collective: Collective::AllReduceRmsNorm,
            dtype: x.desc.dtype,
            group,
            tag,
            outer: elements(rows),
            inner: elements(row),
            input: x.data,
            output: outputs[0].data,
            norm: Some(Norm {
                residual: residual.data,
                new_residual: outputs[1].data,
                weight: weight.data,
                weight_type: weight.desc.dtype,
                bias: bias.map(|bias| bias.data),
                epsilon: self.epsilon,
                weight_offset: self.weight_offset,
                quant,
            }),
            has_product: false,
        }
    }
}

pub(super) fn check_type(name: &str, given: Option<&DataType>, wanted: DataType) -> Result<()> {
    match given {
        Some(&given) if given != wanted => {
            Err(Error::invalid(format!("{name} is {given}; cast it to {wanted}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn check_row(name: &str, shape: Option<&Shape>, x: &Shape) -> Result<()> {
    match shape.filter(|shape| x.dims().last().is_some_and(|&hidden| !is_row(shape, hidden))) {
        None => Ok(()),
        Some(shape) => Err(Error::invalid(format!(
            "{name} has shape {shape:?}; give it one value for each element of the last axis of x, \
             {x:?}"
        ))),
    }
}

pub(super) fn check_scale(name: &str, shape: Option<&Shape>) -> Result<()> {
    match shape.filter(|shape| !is_row(shape, 1)) {
        None => Ok(()),
        Some(shape) => {
            Err(Error::invalid(format!("{name} has shape {shape:?}; give it one value")))
        }
    }
}

/// Whether `shape` may be `[length]`. Exporters add leading ones to broadcast.
fn is_row(shape: &Shape, length: i64) -> bool {
    let (&last, leading) = shape.dims().split_last().unwrap_or((&1, &[]));
    may_equal(last, length) && leading.iter().all(|&dim| may_equal(dim, 1))
}
