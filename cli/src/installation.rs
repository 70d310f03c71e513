//! What was installed with this command: its library, and the Python that has its package.

use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

pub const LIBRARY: &str = "libmdtrt.so";

/// Names the interpreter. The package's own `mdtrt` sets it.
const PYTHON: &str = "MDTRT_PYTHON";

/// Prints the fields of [`Python`]. Its first line keeps the current folder's modules out.
const SURVEY: &str = r#"
import sys; sys.path[:] = filter(None, sys.path)
import os, mdtrt
failure = ""
try:
    if sys.argv[1:]:
        mdtrt.load()
except Exception as error:
    failure = str(error)
with open("/proc/self/maps", "rb") as maps:
    files = sorted({line[line.index(b"/") : -1] for line in maps if b"/" in line})
fields = [b"", *map(os.fsencode, [sys.executable, failure, *sys.path]), *files]
sys.stdout.flush()
sys.stdout.buffer.write(b"\0".join(fields))
"#;

pub fn library() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot find the mdtrt program's own path")?;
    let places = [LIBRARY.into(), format!("../lib/{LIBRARY}")];
    let found = places.iter().find_map(|place| program.with_file_name(place).canonicalize().ok());
    found.with_context(|| {
        format!("{LIBRARY} is neither beside {} nor in ../lib; run `make build`", program.display())
    })
}

/// A Python that has imported the package `mdtrt`.
pub struct Python {
    pub program: PathBuf,
    /// Why `mdtrt.load()` failed, if it did.
    pub failure: Option<String>,
    /// Its `sys.path`, and the files that it had loaded.
    pub paths: Vec<PathBuf>,
}

impl Python {
    /// The one that started this command, else the one on PATH, else the checkout's. Importing
    /// TensorRT takes a second, so it is optional.
    pub fn find(with_tensorrt: bool) -> Option<Self> {
        let program = env::current_exe().ok();
        let checkout = program.map(|it| it.with_file_name("../../.venv/bin/python"));
        let candidates = match env::var_os(PYTHON).filter(|it| !it.is_empty()) {
            Some(named) => vec![named.into()],
            None => ["python3".into()].into_iter().chain(checkout).collect(),
        };
        candidates.into_iter().find_map(|program| Self::ask(program, with_tensorrt))
    }

    fn ask(program: PathBuf, with_tensorrt: bool) -> Option<Self> {
        let mut command = Command::new(program);
        command.args(["-c", SURVEY]).args(with_tensorrt.then_some("load")).stdin(Stdio::null());
        let output = command.output().ok().filter(|output| output.status.success())?;
        // Whatever the imports printed comes first.
        let mut fields = output.stdout.split(|&byte| byte == 0).skip(1).map(OsStr::from_bytes);
        let (program, failure) = (fields.next()?, fields.next()?);
        Some(Self {
            program: program.into(),
            failure: (!failure.is_empty()).then(|| failure.to_string_lossy().into()),
            paths: fields.map(PathBuf::from).collect(),
        })
    }
}
