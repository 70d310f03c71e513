//! The values that the measuring commands take.

use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use mdtrt_comm::DataType;

use super::workload::{Kind, MOST_RANKS, plugins};

const MOST_BYTES: usize = 16 << 30;

pub fn plugin() -> impl TypedValueParser<Value = Kind> {
    one_of(plugins().collect())
}

pub fn float() -> impl TypedValueParser<Value = DataType> {
    one_of([DataType::Bf16, DataType::Fp16, DataType::Fp32].map(|it| (it.name(), it)).into())
}

pub fn ranks(least: u64) -> RangedU64ValueParser<usize> {
    (least..=MOST_RANKS.into()).into()
}

pub fn hidden() -> RangedU64ValueParser<usize> {
    (1..=1 << 24).into()
}

pub fn bytes(text: &str) -> Result<usize, String> {
    let scaled = |(suffix, shift): (&str, u32)| {
        text.to_uppercase().strip_suffix(suffix)?.parse::<usize>().ok()?.checked_mul(1 << shift)
    };
    let bytes = [("", 0), ("K", 10), ("M", 20), ("G", 30)].into_iter().find_map(scaled);
    let bytes = bytes.filter(|bytes| (1..=MOST_BYTES).contains(bytes));
    bytes.ok_or_else(|| "give a size from 1 to 16G, such as 4096, 16K or 8M".into())
}

fn one_of<T: Copy + Send + Sync + 'static>(
    all: Vec<(&'static str, T)>,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(|(name, _)| *name)).map(move |text| {
        let named = all.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text));
        named.expect("the parser knows the same names").1
    })
}
