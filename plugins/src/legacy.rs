//! TensorRT-LLM's plugins, as Torch-TensorRT's fallback converters ask for them.

use mdtrt_comm::{Error, Result};

use crate::fields::{GROUP, REDUCE_OP, WORLD_SIZE};
use crate::raw::{CHAR, INT32};
use crate::{Operation, Phase, Plugin, RawField, STATE_FIELD};

/// Their namespace.
pub const NAMESPACE: &str = "tensorrt_llm";

/// Their names, which are those of our operations.
pub const NAMES: [&str; 3] = ["AllGather", "ReduceScatter", "AllReduce"];

/// The name and `PluginFieldType` of the one field that is used.
pub const FIELD: (&str, i32) = ("group", INT32);

/// [`Plugin::create`] from TensorRT-LLM's fields, or from our saved state.
///
/// Other fields are ignored, as they were there. `type_id` must be: it always claims FP32.
pub fn create(
    op: &'static Operation,
    name: &str,
    given: &[RawField],
    phase: Phase,
) -> Result<Plugin> {
    if given.iter().any(|field| field.name == STATE_FIELD) {
        return Plugin::create(op, name, given, phase);
    }
    let within = |error: Error| error.within(format_args!("{NAMESPACE}'s {}", op.name()));
    let ranks = read_group(given).map_err(within)?;
    let group: Vec<u8> = ranks.iter().flat_map(|rank| rank.to_le_bytes()).collect();
    // The converters always name the whole job.
    let world_size = ranks[ranks.len() - 1].saturating_add(1).to_le_bytes();
    let ours = [
        RawField { name: WORLD_SIZE.name, type_code: INT32, data: &world_size },
        RawField { name: GROUP.name, type_code: INT32, data: &group },
        RawField { name: REDUCE_OP.name, type_code: CHAR, data: b"sum" },
    ];
    Plugin::create(op, name, &op.taken(ours), phase)
}

/// The group in ascending order, which is how TensorRT-LLM kept it. Not empty.
fn read_group(given: &[RawField]) -> Result<Vec<i32>> {
    let integers = |name: &str| -> Result<Vec<i64>> {
        let Some(field) = given.iter().find(|field| field.name == name) else { return Ok(vec![]) };
        Ok(field.integers().map_err(|error| error.within(format!("field `{name}`")))?.collect())
    };
    if integers("fusion_op")?.iter().any(|&fusion| fusion != 0) {
        return Err(Error::invalid(
            "`fusion_op` must be 0; for the fused norm, use mdtrt's plugin AllReduceRmsNorm",
        ));
    }
    let ranks: std::result::Result<Vec<i32>, _> =
        integers(FIELD.0)?.into_iter().map(i32::try_from).collect();
    let ranks = ranks.ok().filter(|ranks| !ranks.is_empty());
    let mut ranks = ranks.ok_or_else(|| Error::invalid("field `group` must list the ranks"))?;
    ranks.sort_unstable();
    Ok(ranks)
}
