//! A matrix product in front of a sum, or of the fused norm: it stands in for their x.

use arrayvec::ArrayVec;
use mdtrt_comm::{Call, Collective, DataType, Error, Gemm, Group, ReduceOp, Result};

use super::all_reduce_rms_norm::{self as norm, check_row, check_scale, check_type};
use super::{DimRules, Operation, PerTensor, Signature, plain};
use crate::field::{Absent, FieldSpec, Fields, Kind, Value};
use crate::tensor::{MAX_DIMS, Operand, Shape, TensorDesc, elements, may_equal};

pub(super) static ALL_REDUCE: Operation = Operation {
    name: "GemmAllReduce",
    own_fields: &[&OUTPUT_TYPE, &norm::HAS_BIAS],
    signature: |fields| {
        let sum = plain::signature(Collective::AllReduce(ReduceOp::Sum), fields);
        Product::signature(fields, sum, fields.integer(&norm::HAS_BIAS) == 1)
    },
};

pub(super) static ALL_REDUCE_RMS_NORM: Operation = Operation {
    name: "GemmAllReduceRmsNorm",
    own_fields: &[
        &OUTPUT_TYPE,
        &norm::EPSILON,
        &norm::WEIGHT_OFFSET,
        &norm::HAS_BIAS,
        &norm::QUANT,
    ],
    signature: |fields| Product::signature(fields, (norm::OPERATION.signature)(fields), false),
};

static OUTPUT_TYPE: FieldSpec = FieldSpec::new(
    "output_type",
    "the product's type; `auto` is the type of a, which must then not be FP8",
    Kind::Choice(|| OUTPUT_TYPES.map(type_name).into()),
    Absent::Use(Value::Choice("auto")),
);

const OUTPUT_TYPES: [Option<DataType>; 4] =
    [None, Some(DataType::Fp32), Some(DataType::Fp16), Some(DataType::Bf16)];

fn type_name(dtype: Option<DataType>) -> &'static str {
    dtype.map_or("auto", DataType::name)
}

#[derive(Debug)]
struct Product {
    collective: Box<dyn Signature>,
    output_type: Option<DataType>,
    /// Whether it takes a bias that the collective does not.
    has_bias: bool,
    /// Without and with the scales.
    input_names: [Vec<&'static str>; 2],
}

/// Something about each input, by name.
struct Inputs<'a, T> {
    a: &'a T,
    w: &'a T,
    scales: Option<&'a [T; 2]>,
    bias: Option<&'a T>,
    /// The collective's inputs after x.
    rest: &'a [T],
}

impl<T: Copy> Inputs<'_, T> {
    fn of_collective(&self, x: T) -> PerTensor<T> {
        [x].iter().chain(self.rest).copied().collect()
    }
}

impl Product {
    fn signature(
        fields: &Fields,
        collective: Box<dyn Signature>,
        has_bias: bool,
    ) -> Box<dyn Signature> {
        let rest = if has_bias { &["bias"] } else { &collective.input_names(0)[1..] };
        let input_names =
            [&[][..], &["a scale", "w scale"]].map(|scales| [&["a", "w"], scales, rest].concat());
        let output_type = fields.choice(&OUTPUT_TYPE, &OUTPUT_TYPES, type_name);
        Box::new(Self { collective, output_type, has_bias, input_names })
    }

    fn has_scales(&self, count: usize) -> bool {
        count == self.input_names[1].len()
    }

    fn unpack<'a, T>(&self, inputs: &'a [T]) -> Inputs<'a, T> {
        let (scales, rest) = inputs[2..].split_at(2 * usize::from(self.has_scales(inputs.len())));
        let (bias, rest) = rest.split_at(self.has_bias.into());
        let scales = scales.first_chunk();
        Inputs { a: &inputs[0], w: &inputs[1], scales, bias: bias.first(), rest }
    }
}

/// The shape of the product, which fails only if that is too large.
fn product_shape(a: &Shape, w: &Shape) -> Result<Shape> {
    let rows = &a.dims()[..a.dims().len() - 1];
    Shape::new(&rows.iter().chain(&w.dims()[..1]).copied().collect::<ArrayVec<_, MAX_DIMS>>())
}

impl Signature for Product {
    fn input_names(&self, count: usize) -> &[&'static str] {
        &self.input_names[usize::from(self.has_scales(count))]
    }

    fn output_names(&self) -> &[&'static str] {
        self.collective.output_names()
    }

    fn output_types(&self, inputs: &[DataType]) -> Result<PerTensor<DataType>> {
        let inputs @ Inputs { a: &a, w, scales, bias, .. } = self.unpack(inputs);
        let product = self.output_type.unwrap_or(a);
        Gemm::check_types(a, product)?;
        check_type("w", Some(w), a)?;
        let is_fp8 = a == DataType::Fp8;
        if is_fp8 != scales.is_some() {
            let names = self.input_names[usize::from(is_fp8)].join(", ");
            return Err(Error::invalid(format!(
                "a is {a}, and fp8 alone takes two scales; give the inputs {names}"
            )));
        }
        check_type("a scale", scales.map(|it| &it[0]), DataType::Fp32)?;
        check_type("w scale", scales.map(|it| &it[1]), DataType::Fp32)?;
        check_type("bias", bias, product)?;
        self.collective.output_types(&inputs.of_collective(product))
    }

    fn check_shapes(&self, inputs: &[&Shape]) -> Result<()> {
        let inputs @ Inputs { a, w, scales, bias, .. } = self.unpack(inputs);
        let (hidden, depth) = match (a.dims(), w.dims()) {
            (&[.., k], &[hidden, depth]) if may_equal(k, depth) => (hidden, k.max(depth)),
            _ => {
                return Err(Error::invalid(format!(
                    "a has shape {a:?} and w {w:?}; give a as [..., K] and w as [H, K]"
                )));
            }
        };
        let x = product_shape(a, w)?;
        check_row("bias", bias.copied(), &x)?;
        if let Some([a_scale, w_scale]) = scales {
            check_scale("a scale", Some(a_scale)).and(check_scale("w scale", Some(w_scale)))?;
            let multiple = Gemm::FP8_MULTIPLE as i64;
            if [hidden, depth].iter().any(|&dim| dim > 0 && dim % multiple != 0) {
                return Err(Error::invalid(format!(
                    "K is {depth} and H is {hidden}, but FP8 needs multiples of {multiple}; pad them"
                )));
            }
        }
        self.collective.check_shapes(&inputs.of_collective(&x))
    }

    fn output_dims(&self, output: usize, inputs: &[&Shape]) -> DimRules {
        // The product has as many axes as a, and differs only in the last.
        let inputs = self.unpack(inputs);
        let mut rules = self.collective.output_dims(output, &inputs.of_collective(inputs.a));
        if let Some(last) = rules.last_mut() {
            (last.input, last.axis) = (1, 0);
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
        // The sum, or the new residual, is like the product.
        let x @ Operand { desc: TensorDesc { shape, .. }, .. } =
            *outputs.get(1).unwrap_or(&outputs[0]);
        let (rows, row) = shape.dims().split_at(shape.dims().len() - 1);
        let call = self.collective.call(group, tag, &self.unpack(inputs).of_collective(x), outputs);
        Call { outer: elements(rows), inner: elements(row), ..call }
    }

    fn gemm<'a>(&self, inputs: &[Operand<'a>]) -> Option<Gemm<'a>> {
        let Inputs { a, w, scales, bias, .. } = self.unpack(inputs);
        Some(Gemm {
            a: a.data,
            w: w.data,
            dtype: a.desc.dtype,
            depth: elements(&w.desc.shape.dims()[1..]),
            scales: scales.map(|scales| scales.map(|scale| scale.data)),
            bias: bias.map(|bias| bias.data),
        })
    }
}
