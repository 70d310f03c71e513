//! `mdtrt bench`: times a collective over a range of sizes.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use log::LevelFilter;
use mdtrt_comm::DataType;
use serde_json::json;

use crate::installation::Python;
use crate::measure::{self, Kind, Machine, Measurement, Ranks, Workload, options, room};
use crate::print;

/// Time a collective over a range of sizes, and check its results
#[derive(Args)]
pub struct Bench {
    /// The plugin to run
    #[arg(long, default_value = "AllReduce", value_parser = options::plugin(), ignore_case = true)]
    op: Kind,
    /// How many ranks to run; they take the GPUs in turn [default: one for each GPU, at least 2]
    #[arg(short = 'n', value_name = "N", value_parser = options::ranks(1))]
    ranks: Option<usize>,
    /// The tensors' type
    #[arg(long, default_value = "bf16", value_parser = options::float(), ignore_case = true)]
    dtype: DataType,
    /// The length of a norm's or a GEMM's rows
    #[arg(long, default_value = "8192", value_parser = options::hidden())]
    hidden: usize,
    /// A GEMM's K on each rank
    #[arg(long, default_value = "1024", value_parser = options::hidden())]
    depth: usize,
    /// The first size; each next one is twice as large
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "16K", value_parser = options::bytes)]
    min_bytes: usize,
    /// The last size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = options::bytes)]
    max_bytes: usize,
    /// Keep tensors in CPU memory, which needs no GPU
    #[arg(long)]
    host: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Bench {
    pub fn execute(self) -> Result<ExitCode> {
        let python = if self.host { None } else { Python::find(false) };
        let settings = measure::prepare(LevelFilter::Warn, python.as_ref())?;
        let machine = match self.host {
            true => Machine::host(self.ranks.unwrap_or(2)),
            false => Machine::gpus(self.ranks).context("without --host, this needs a GPU")?,
        };
        let Self { op: Kind { collective, has_gemm, norm }, dtype, hidden, .. } = self;
        let k = has_gemm.then_some(self.depth);
        let workload = Workload { collective, norm, dtype, hidden, k, ranks: machine.ranks() };
        let pieces = workload.doubling(self.min_bytes, self.max_bytes)?;
        room::check(&machine, workload, &pieces)?;
        let mut ranks = Ranks::meet(&machine, workload, settings)?;
        let (op, hidden) = (workload.name(), workload.has_rows().then_some(hidden));
        if !self.json {
            let rows = hidden.map_or(String::new(), |hidden| format!(" in rows of {hidden}"));
            let rows = rows + &k.map_or(String::new(), |k| format!(" with K {k}"));
            let (ranks, transport) = (machine.summary(), ranks.transport());
            print(format_args!("# {op} of {dtype}{rows}, {ranks}, {transport} transport"))?;
            print("#   size (B)    time (us)  algorithm  algbw (GB/s)  busbw (GB/s)   wrong")?;
        }

        let (mut results, mut all_wrong) = (Vec::new(), 0);
        for piece in pieces {
            let Measurement { size, seconds, algorithm, wrong_values: wrong } =
                ranks.measure(piece)?;
            let (time, speed) = (seconds * 1e6, size as f64 / seconds / 1e9);
            let bus = speed * workload.bus_factor();
            if !self.json {
                print(format_args!(
                    "{size:>12} {time:>12.2} {algorithm:>10} {speed:>13.2} {bus:>13.2} {wrong:>7}"
                ))?;
            }
            results.push(json!({
                "bytes": size, "time_us": time, "algorithm": algorithm,
                "algbw_gb_s": speed, "busbw_gb_s": bus, "wrong": wrong,
            }));
            all_wrong += wrong;
        }
        if self.json {
            print(json!({
                "operation": op, "dtype": dtype.name(), "hidden": hidden, "depth": k,
                "ranks": machine.ranks(), "gpus": machine.gpus, "transport": ranks.transport(),
                "results": results,
            }))?;
        }
        ensure!(all_wrong == 0, "{all_wrong} values were wrong; run `mdtrt doctor`");
        Ok(ExitCode::SUCCESS)
    }
}
