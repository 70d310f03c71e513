//! What the library has logged in this process.

use std::sync::Mutex;

use log::{Level, LevelFilter};

pub struct Log(Mutex<Vec<(Level, String)>>);

impl Log {
    /// Keeps warnings and errors from now on.
    pub fn start() -> &'static Self {
        static LOG: Log = Log(Mutex::new(Vec::new()));
        // An earlier test may have done this.
        let _ = log::set_logger(&LOG);
        log::set_max_level(LevelFilter::Warn);
        &LOG
    }

    /// The same, with what is logged for information too.
    pub fn start_verbose() -> &'static Self {
        let log = Self::start();
        log::set_max_level(LevelFilter::Info);
        log
    }

    /// The lines at `level` that hold all of `phrases`.
    pub fn count(&self, level: Level, phrases: &[&str]) -> usize {
        let is_it = |line: &str| phrases.iter().all(|phrase| line.contains(phrase));
        self.0.lock().unwrap().iter().filter(|(at, line)| *at == level && is_it(line)).count()
    }
}

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push((record.level(), record.args().to_string()));
    }

    fn flush(&self) {}
}
