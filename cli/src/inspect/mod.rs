//! `mdtrt inspect`: lists the collectives in engine files.

mod fit;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use mdtrt_plugins::{LayerSpec, Value, scan};
use serde_json::json;

use crate::{print, report};

/// List the collectives in engine files, and check that several fit together
#[derive(Args)]
pub struct Inspect {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// One engine, or the engines of all ranks. Those that save no rank go in order of rank
    #[arg(value_name = "ENGINE", required = true)]
    paths: Vec<PathBuf>,
}

struct Engine {
    path: String,
    layers: Vec<LayerSpec>,
}

impl Inspect {
    pub fn execute(self) -> Result<ExitCode> {
        let mut problems = Vec::new();
        let engines: Vec<_> =
            self.paths.iter().filter_map(|path| read(path, &mut problems)).collect();
        // What could not be read would only be reported again, as missing.
        if problems.is_empty() {
            problems = fit::problems(&engines);
        }
        let text =
            if self.json { as_json(&engines, &problems) } else { as_text(&engines, &problems) };
        print(text)?;
        problems.iter().for_each(report);
        Ok(if problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

fn read(file: &Path, problems: &mut Vec<String>) -> Option<Engine> {
    let path = file.display().to_string();
    match File::open(file).and_then(scan) {
        Ok(found) => {
            problems.extend(found.faults.iter().map(|fault| format!("{path}: {fault}")));
            Some(Engine { path, layers: found.layers })
        }
        Err(error) => {
            problems.push(format!("cannot read {path}: {error}; name an engine file"));
            None
        }
    }
}

fn as_text(engines: &[Engine], problems: &[String]) -> String {
    let mut lines = Vec::new();
    for Engine { path, layers } in engines {
        lines.push(match layers.len() {
            0 => {
                format!("{path}: no mdtrt collectives; is it an engine built with mdtrt's plugins?")
            }
            1 => format!("{path}: 1 collective"),
            count => format!("{path}: {count} collectives"),
        });
        lines.extend(layers.iter().map(|it| format!("  {:?}: {}", it.name(), it.summary())));
    }
    if engines.len() > 1 && problems.is_empty() {
        lines.push(format!("The {} engines fit together.", engines.len()));
    }
    lines.join("\n")
}

fn as_json(engines: &[Engine], problems: &[String]) -> String {
    let engines = engines.iter().map(|Engine { path, layers }| {
        json!({"path": path, "collectives": layers.iter().map(collective).collect::<Vec<_>>()})
    });
    json!({"engines": engines.collect::<Vec<_>>(), "problems": problems}).to_string()
}

fn collective(layer: &LayerSpec) -> serde_json::Value {
    let mut object = json!({"layer": layer.name(), "operation": layer.operation().name()});
    for (name, value) in layer.fields() {
        object[name] = match value {
            Value::Integer(number) => json!(number),
            // Through its shortest digits, or 1e-5 would show as 9.999999747378752e-6.
            Value::Float(number) => json!(number.to_string().parse::<f64>().ok()),
            Value::Ranks(ranks) => json!(ranks),
            Value::Choice(word) => json!(word),
        };
    }
    object
}
