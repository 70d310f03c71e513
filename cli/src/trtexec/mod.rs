//! `mdtrt trtexec`: `mdtrt run` with the flags that keep several trtexecs in step.

mod faults;
mod saved_engine;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use faults::Faults;
use mdtrt_comm::settings;
use saved_engine::SavedEngine;

use crate::installation::{self, LIBRARY};
use crate::onnx::Model;
use crate::placeholders::Place;
use crate::run::Launch;
use crate::{gpus, report};

/// By default trtexec loops by its own clock, so ranks would make different numbers of calls.
const TIMED_FLAGS: [&str; 2] = ["--warmUp", "--duration"];

/// With any of these the user has chosen types, which a strongly typed build would not allow.
const PRECISION_FLAGS: [&str; 12] = [
    "--fp16",
    "--bf16",
    "--int8",
    "--fp8",
    "--int4",
    "--best",
    "--calib",
    "--precisionConstraints",
    "--layerPrecisions",
    "--layerOutputTypes",
    "--inputIOFormats",
    "--outputIOFormats",
];

/// With any of these a lean runtime runs the engine.
const LEAN_FLAGS: [&str; 3] = ["--versionCompatible", "--vc", "--leanDLLPath"];

/// Start trtexec once for each rank, adding the plugin, device and lockstep flags
#[derive(Args)]
pub struct Trtexec {
    #[command(flatten)]
    launch: Launch,
    /// trtexec's arguments, such as --loadEngine=rank{rank}.plan. They win over the added ones
    #[arg(value_name = "ARGS", required = true, last = true)]
    arguments: Vec<OsString>,
}

impl Trtexec {
    pub fn execute(self) -> Result<ExitCode> {
        let engines = self.saved_engines()?;
        let plugin_flag = self.plugin_flag()?;
        self.warn_of_timed_loops();
        let gpu_count = (!self.has("--device")).then(|| gpus::visible().len());
        let faults = Faults::new()?;
        let adjust = |command: &mut Command, place: Place| {
            command.args(&plugin_flag).args(self.added_flags(place));
            command.env(settings::FAULT_FILE, faults.path());
            if let Some(count) = gpu_count {
                let local_rank = place.local_rank as usize;
                let device = local_rank.checked_rem(count).unwrap_or(local_rank);
                command.arg(format!("--device={device}"));
            }
        };
        let words = [&["trtexec".into()], &self.arguments[..]].concat();
        self.launch.start(&words, adjust, |succeeded| {
            let failed = engines.iter().filter(|(rank, _)| !succeeded.contains(rank));
            failed.for_each(|(_, engine)| engine.remove_if_unfinished());
            faults.check()
        })
    }

    /// The engines that the ranks are about to write, each with its rank.
    fn saved_engines(&self) -> Result<Vec<(u32, SavedEngine)>> {
        let (places, mut engines) = (self.launch.places()?, Vec::new());
        for path in self.values("--saveEngine") {
            ensure!(
                places.len() == 1 || places[0].fill_in(path) != places[1].fill_in(path),
                "every rank would write {}; name a file for each: --saveEngine=rank{{rank}}.plan",
                path.display()
            );
            let engine = |place: &Place| (place.rank, SavedEngine::at(place.fill_in(path).into()));
            engines.extend(places.iter().map(engine));
        }
        Ok(engines)
    }

    fn plugin_flag(&self) -> Result<Option<OsString>> {
        let flags = ["--staticPlugins", "--dynamicPlugins", "--plugins"];
        let mut given = flags.into_iter().flat_map(|flag| self.values(flag));
        if given.any(|path| path.to_string_lossy().contains(LIBRARY)) {
            return Ok(None);
        }
        // Static plugins reach only the full runtime's registry.
        let is_full = self.values("--useRuntime").all(|runtime| runtime == "full")
            && !LEAN_FLAGS.iter().any(|flag| self.has(flag));
        let flag = if is_full { "--staticPlugins=" } else { "--dynamicPlugins=" };
        let library = installation::library()
            .map_err(|error| anyhow!("{error:#}, or pass {flag}PATH/{LIBRARY}"))?;
        Ok(Some(OsString::from_iter([flag.as_ref(), library.as_os_str()])))
    }

    fn warn_of_timed_loops(&self) {
        for flag in TIMED_FLAGS {
            let mut times = self.values(flag).filter_map(|it| it.to_str()?.parse::<f32>().ok());
            // A duration of -1 has no end, and so no rank ends first.
            if times.any(|time| time > 0.0) {
                report(format_args!(
                    "warning: with {flag} above 0 the ranks make different numbers of calls, and \
                     those that make more will fail; use --iterations instead"
                ));
            }
        }
    }

    /// trtexec refuses most flags when they are repeated, so the user's own are left out.
    fn added_flags(&self, place: Place) -> Vec<String> {
        let mut flags = Vec::from(TIMED_FLAGS.map(|flag| (flag, "=0")));
        flags.push(("--iterations", "=100"));
        if !self.has("--loadEngine") {
            // TensorRT 10 would otherwise offer the plugins only fp32, whatever the model's types.
            if !PRECISION_FLAGS.iter().any(|flag| self.has(flag)) {
                flags.push(("--stronglyTyped", ""));
            }
            if !self.is_chained(place) {
                flags.push(("--maxAuxStreams", "=0"));
            }
        }
        flags.retain(|(flag, _)| !self.has(flag));
        flags.into_iter().map(|(flag, value)| format!("{flag}{value}")).collect()
    }

    /// Whether this rank's collectives are known to run one at a time on any number of streams.
    fn is_chained(&self, place: Place) -> bool {
        // If the model cannot be read, trtexec will say so.
        let read = |path| Model::read(Path::new(&place.fill_in(path))).ok();
        self.values("--onnx").next().and_then(read).is_some_and(|model| model.is_chained())
    }

    fn has(&self, flag: &str) -> bool {
        self.values(flag).next().is_some()
    }

    /// The values that the user gave `flag`. trtexec knows only `--flag` and `--flag=value`.
    fn values(&self, flag: &str) -> impl Iterator<Item = &OsStr> {
        self.arguments.iter().filter_map(move |argument| {
            match argument.as_bytes().strip_prefix(flag.as_bytes())? {
                [b'=', value @ ..] | value @ [] => Some(OsStr::from_bytes(value)),
                _ => None,
            }
        })
    }
}
