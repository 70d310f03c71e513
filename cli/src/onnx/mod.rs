//! Finds the plugins' nodes in an ONNX file, as TensorRT's parser would.

mod proto;

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use mdtrt_plugins::{CHAR, FLOAT32, INT64, NAMESPACE, VERSION};
use mdtrt_plugins::{LayerSpec, RawField, Value, operation};
use memmap2::Mmap;
use prost::Message;
use proto::{AttributeProto, FunctionProto, ModelProto, NodeProto};

/// Of subgraphs and calls of functions. It ends a function that calls itself.
const MAX_DEPTH: usize = 200;

/// A model's collectives, in the order of its nodes.
pub struct Model {
    pub nodes: Vec<Node>,
}

/// One plugin's node.
pub struct Node {
    pub layer: Result<LayerSpec>,
    /// The names of its last input and its last output, unless it is in a subgraph or a function.
    ends: Option<(String, String)>,
}

impl Model {
    pub fn read(path: &Path) -> Result<Self> {
        // Opening a FIFO would take its bytes from the program that they are meant for.
        ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
        // SAFETY: nothing is to change a model while it is read. The weights' pages are not touched.
        let bytes = unsafe { Mmap::map(&File::open(path)?) }?;
        let model = ModelProto::decode(&bytes[..]).context("it is not a whole ONNX model")?;
        let graph = model.graph.as_ref().context("it is not a whole ONNX model")?;
        let functions = model.functions.iter();
        let functions = functions.map(|it| ([&*it.domain, &it.name, &it.overload], it)).collect();
        let mut search = Search { functions, found: Vec::new() };
        search.visit(&graph.node, &Attributes::new(), 0)?;
        Ok(Self { nodes: search.found })
    }

    /// Whether there are collectives, all in the main graph, and each takes the token of the last.
    pub fn is_chained(&self) -> bool {
        let is_linked = |pair: &[Node]| match [&pair[0].ends, &pair[1].ends] {
            [Some((_, token)), Some((after, _))] => {
                token == after && pair[0].is_set("has_token") && pair[1].is_set("has_after")
            }
            _ => false,
        };
        self.nodes.first().is_some_and(|first| first.ends.is_some())
            && self.nodes.windows(2).all(is_linked)
    }
}

impl Node {
    fn is_set(&self, flag: &str) -> bool {
        let mut fields = self.layer.iter().flat_map(LayerSpec::fields);
        fields.any(|field| field == (flag, &Value::Integer(1)))
    }
}

type Attributes<'a> = BTreeMap<&'a str, &'a AttributeProto>;

struct Search<'a> {
    /// By domain, name and overload.
    functions: HashMap<[&'a str; 3], &'a FunctionProto>,
    found: Vec<Node>,
}

impl<'a> Search<'a> {
    /// `given` are the attributes of the function that `nodes` are in.
    fn visit(
        &mut self,
        nodes: &'a [NodeProto],
        given: &Attributes<'a>,
        depth: usize,
    ) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, "its functions call each other without end");
        for node in nodes {
            let resolve = |it: &'a AttributeProto| match &*it.ref_attr_name {
                "" => Some((&*it.name, it)),
                name => Some((&*it.name, *given.get(name)?)),
            };
            let attributes: Attributes = node.attribute.iter().filter_map(resolve).collect();
            let namespace = attributes.get("plugin_namespace").map(|it| &it.s[..]);
            let key = [&*node.domain, &node.op_type, &node.overload];
            if let Some(&function) = self.functions.get(&key) {
                let defaults = function.attribute_proto.iter().map(|it| (&*it.name, it));
                self.visit(&function.node, &defaults.chain(attributes).collect(), depth + 1)?;
            } else if node.domain == NAMESPACE || namespace == Some(NAMESPACE.as_bytes()) {
                let ends = node.input.last().cloned().zip(node.output.last().cloned());
                let layer = layer(node, attributes);
                self.found.push(Node { layer, ends: ends.filter(|_| depth == 0) });
            } else {
                for graph in attributes.values().flat_map(|it| it.g.iter().chain(&it.graphs)) {
                    self.visit(&graph.node, given, depth + 1)?;
                }
            }
        }
        Ok(())
    }
}

/// Unlike the parser, this does not drop a misspelt attribute.
fn layer(node: &NodeProto, mut attributes: Attributes) -> Result<LayerSpec> {
    // The parser's name for it, from which the default tag is made.
    let name = match &*node.name {
        "" => format!("node_of_{}", node.output.first().map_or("", String::as_str)),
        name => name.into(),
    };
    let title = format!("{} {name:?}", node.op_type);
    attributes.remove("plugin_namespace");
    ensure!(
        attributes.remove("plugin_version").is_none_or(|it| it.s == VERSION.as_bytes()),
        "{title}: `plugin_version` is wrong; set it to the string {VERSION:?}"
    );
    let mut values = Vec::new();
    for (name, it) in attributes {
        let (type_code, data): (_, Vec<u8>) = match it.r#type {
            AttributeProto::FLOAT => (FLOAT32, it.f.to_le_bytes().into()),
            AttributeProto::INT => (INT64, it.i.to_le_bytes().into()),
            AttributeProto::INTS => (INT64, it.ints.iter().flat_map(|n| n.to_le_bytes()).collect()),
            AttributeProto::STRING => (CHAR, it.s.clone()),
            _ => bail!(
                "{title}: `{name}` has a type that no field has; use INT, INTS, FLOAT or STRING"
            ),
        };
        values.push((name, type_code, data));
    }
    let fields =
        values.iter().map(|&(name, type_code, ref data)| RawField { name, type_code, data });
    let operation = operation(&node.op_type).with_context(|| format!("node {name:?}"))?;
    Ok(LayerSpec::new(operation, &name, &Vec::from_iter(fields))?)
}
