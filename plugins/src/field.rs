//! Describing a field, and parsing its value.

use std::fmt;

use mdtrt_comm::{Error, Group, MAX_DIMS, Result};
use serde::Serialize;

use crate::raw::{self, RawField, quoted};

/// The description of one field.
#[derive(Debug)]
pub struct FieldSpec {
    /// The field's name.
    pub name: &'static str,
    /// The `PluginFieldType` that is declared and saved. Other widths are accepted too.
    pub type_code: i32,
    /// What the field is for.
    pub meaning: &'static str,
    kind: Kind,
    absent: Absent,
    /// Whether all members must have one value.
    pub(crate) is_shared: bool,
    is_saved_at_default: bool,
}

/// The values that a field takes.
#[derive(Debug)]
pub(crate) enum Kind {
    /// From the first to the second, inclusive.
    Integer(i32, i32),
    Float,
    NonNegativeFloat,
    Ranks,
    Lengths,
    Choice(fn() -> Vec<&'static str>),
}

/// What to do when a field is not given.
#[derive(Debug)]
pub(crate) enum Absent {
    Refuse,
    Use(Value),
    /// As the text says, from the layer's name and the fields that come earlier.
    Derive(&'static str, fn(&str, &Fields) -> Value),
}

impl FieldSpec {
    pub(crate) const fn new(
        name: &'static str,
        meaning: &'static str,
        kind: Kind,
        absent: Absent,
    ) -> Self {
        let type_code = match kind {
            Kind::Integer(..) | Kind::Ranks | Kind::Lengths => raw::INT32,
            Kind::Float | Kind::NonNegativeFloat => raw::FLOAT32,
            Kind::Choice(_) => raw::CHAR,
        };
        Self { name, type_code, meaning, kind, absent, is_shared: true, is_saved_at_default: true }
    }

    pub(crate) const fn not_shared(mut self) -> Self {
        self.is_shared = false;
        self
    }

    /// For a field that is newer than its operation. A layer that does not use it keeps its saved
    /// bytes, which older libraries can then still read.
    pub(crate) const fn saved_if_set(mut self) -> Self {
        self.is_saved_at_default = false;
        self
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self.kind {
            Kind::Integer(..) => "int",
            Kind::Float | Kind::NonNegativeFloat => "float",
            Kind::Ranks | Kind::Lengths => "ints",
            Kind::Choice(_) => "str",
        }
    }

    /// The default, if it follows from nothing else.
    pub(crate) fn fixed_default(&self) -> Option<&Value> {
        if let Absent::Use(value) = &self.absent { Some(value) } else { None }
    }

    /// The values that the field takes, in words.
    pub fn accepts(&self) -> String {
        match self.kind {
            Kind::Integer(least, most) if least == most => format!("only {least}"),
            Kind::Integer(least, most) => format!("an integer from {least} to {most}"),
            Kind::Float => "a finite 32-bit float".into(),
            Kind::NonNegativeFloat => "a finite 32-bit float, 0 or more".into(),
            Kind::Ranks => format!("up to {} distinct ranks below `world_size`", Group::MAX_RANKS),
            Kind::Lengths => format!("up to {MAX_DIMS} integers from -{MAX_DIMS} to {}", i32::MAX),
            Kind::Choice(names) => format!("one of the strings `{}`", names().join("`, `")),
        }
    }

    /// The field's default in words, unless it is required.
    pub fn default(&self) -> Option<String> {
        match &self.absent {
            Absent::Refuse => None,
            Absent::Use(value) => Some(value.to_string()),
            Absent::Derive(words, _) => Some((*words).into()),
        }
    }

    /// An error saying that the field `fault`, such as "is missing".
    pub(crate) fn refuse(&self, fault: impl fmt::Display) -> Error {
        Error::invalid(format!("field `{}` {fault}; set it to {}", self.name, self.accepts()))
    }

    /// `None` asks for the default. An error's text completes "field `name` ...".
    fn parse(&self, raw: &RawField) -> Result<Option<Value>> {
        let is = |value: &dyn fmt::Display| Error::invalid(format!("is {value}"));
        Ok(Some(match self.kind {
            Kind::Integer(least, most) => {
                let given = raw.integer()?;
                let value = i32::try_from(given).ok().filter(|n| (least..=most).contains(n));
                Value::Integer(value.ok_or_else(|| is(&given))?)
            }
            Kind::Float | Kind::NonNegativeFloat => {
                let given = raw.float()?;
                let negative = given < 0.0 && matches!(self.kind, Kind::NonNegativeFloat);
                if negative || !(given as f32).is_finite() {
                    return Err(is(&format_args!("{given:?}")));
                }
                Value::Float(given as f32)
            }
            Kind::Ranks => {
                let given = raw.integers()?;
                match given.len() {
                    0 => return Ok(None),
                    1..=Group::MAX_RANKS => {}
                    count => return Err(Error::invalid(format!("has {count} values"))),
                }
                let rank =
                    |n| u32::try_from(n).map_err(|_| Error::invalid(format!("lists rank {n}")));
                Value::Ranks(given.map(rank).collect::<Result<_>>()?)
            }
            Kind::Lengths => {
                let given = raw.integers()?;
                if given.len() > MAX_DIMS {
                    return Err(Error::invalid(format!("has {} values", given.len())));
                }
                let length = |n| {
                    let fitting = i32::try_from(n).ok().filter(|&n| n >= -(MAX_DIMS as i32));
                    fitting.ok_or_else(|| Error::invalid(format!("lists {n}")))
                };
                Value::Lengths(given.map(length).collect::<Result<_>>()?)
            }
            Kind::Choice(names) => {
                let given = raw.text()?;
                let name = names().into_iter().find(|n| n.as_bytes().eq_ignore_ascii_case(given));
                Value::Choice(name.ok_or_else(|| is(&quoted(given)))?)
            }
        }))
    }
}

/// A field's checked value.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Value {
    /// An integer.
    Integer(i32),
    /// A finite float.
    Float(f32),
    /// An ordered list of ranks.
    Ranks(Vec<u32>),
    /// A shape.
    Lengths(Vec<i32>),
    /// One of a fixed set of lower-case words.
    Choice(&'static str),
}

impl Value {
    /// The value as data of its field's `type_code`.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Integer(value) => value.to_le_bytes().into(),
            Self::Float(value) => value.to_le_bytes().into(),
            Self::Ranks(ranks) => ranks.iter().flat_map(|rank| rank.to_le_bytes()).collect(),
            Self::Lengths(all) => all.iter().flat_map(|length| length.to_le_bytes()).collect(),
            Self::Choice(name) => name.as_bytes().into(),
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(value) => write!(f, "{value}"),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Ranks(ranks) => f.write_str(&format!("{ranks:?}").replace(' ', "")),
            Self::Lengths(all) => f.write_str(&format!("{all:?}").replace(' ', "")),
            Self::Choice(name) => f.write_str(name),
        }
    }
}

/// A value for every field of an operation.
///
/// The getters panic on a field that the operation does not list, which no input can cause.
#[derive(Debug)]
pub(crate) struct Fields(Vec<(&'static FieldSpec, Value)>);

impl Fields {
    pub(crate) fn parse(
        specs: &[&'static FieldSpec],
        layer_name: &str,
        given: &[RawField],
    ) -> Result<Self> {
        for (index, field) in given.iter().enumerate() {
            if !specs.iter().any(|spec| spec.name == field.name) {
                let names: Vec<_> = specs.iter().map(|spec| spec.name).collect();
                let (name, names) = (quoted(field.name.as_bytes()), names.join(", "));
                return Err(Error::invalid(format!("unknown field {name}; use only {names}")));
            }
            if given[..index].iter().any(|earlier| earlier.name == field.name) {
                let name = field.name;
                return Err(Error::invalid(format!("field `{name}` is given twice; give it once")));
            }
        }
        let mut fields = Self(Vec::new());
        for &spec in specs {
            let raw = given.iter().find(|field| field.name == spec.name);
            let parsed = raw.map_or(Ok(None), |raw| spec.parse(raw));
            let value = match (parsed.map_err(|fault| spec.refuse(fault))?, &spec.absent) {
                (Some(value), _) => value,
                (None, Absent::Use(value)) => value.clone(),
                (None, Absent::Derive(_, derive)) => derive(layer_name, &fields),
                (None, Absent::Refuse) => {
                    return Err(spec.refuse("is missing (in ONNX, check its spelling)"));
                }
            };
            fields.0.push((spec, value));
        }
        Ok(fields)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&'static FieldSpec, &Value)> {
        self.0.iter().map(|(spec, value)| (*spec, value))
    }

    /// Those that a state holds.
    pub(crate) fn saved(&self) -> impl Iterator<Item = (&'static FieldSpec, &Value)> {
        self.iter().filter(|&(spec, value)| match &spec.absent {
            _ if spec.is_saved_at_default => true,
            Absent::Derive(_, derive) => derive("", self) != *value,
            _ => spec.fixed_default() != Some(value),
        })
    }

    /// Whether the operation has this flag, and it is 1.
    pub(crate) fn is_set(&self, spec: &FieldSpec) -> bool {
        self.get(spec) == Some(&Value::Integer(1))
    }

    pub(crate) fn get(&self, spec: &FieldSpec) -> Option<&Value> {
        self.iter().find(|(other, _)| other.name == spec.name).map(|(_, value)| value)
    }

    pub(crate) fn integer(&self, spec: &FieldSpec) -> i32 {
        let Some(Value::Integer(value)) = self.get(spec) else { undeclared(spec) };
        *value
    }

    /// An integer whose range has no negative values.
    pub(crate) fn count(&self, spec: &FieldSpec) -> u32 {
        self.integer(spec).unsigned_abs()
    }

    pub(crate) fn float(&self, spec: &FieldSpec) -> f32 {
        let Some(Value::Float(value)) = self.get(spec) else { undeclared(spec) };
        *value
    }

    pub(crate) fn ranks(&self, spec: &FieldSpec) -> &[u32] {
        let Some(Value::Ranks(ranks)) = self.get(spec) else { undeclared(spec) };
        ranks
    }

    pub(crate) fn lengths(&self, spec: &FieldSpec) -> &[i32] {
        let Some(Value::Lengths(lengths)) = self.get(spec) else { undeclared(spec) };
        lengths
    }

    /// The one of `options` that the field names.
    pub(crate) fn choice<T: Copy>(
        &self,
        spec: &FieldSpec,
        options: &[T],
        name: fn(T) -> &'static str,
    ) -> T {
        let is_chosen = |option: &T| self.get(spec) == Some(&Value::Choice(name(*option)));
        options.iter().copied().find(is_chosen).unwrap_or_else(|| undeclared(spec))
    }
}

fn undeclared(spec: &FieldSpec) -> ! {
    unreachable!("the operation does not declare `{}` with this kind", spec.name)
}
