//! `{rank}` and `{local_rank}` in a command line.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

/// Where a rank stands in its job, and on its machine.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: u32,
    pub local_rank: u32,
}

impl Place {
    /// `word` as this rank gets it. Works on bytes, since a path need not be UTF-8.
    pub fn fill_in(self, word: &OsStr) -> OsString {
        // In a shell `$$` is the process's id, and starts no variable.
        let mut rules = vec![("$$".to_owned(), "$$".to_owned())];
        for (name, number) in [("{rank}", self.rank), ("{local_rank}", self.local_rank)] {
            let (escaped, variable) = (format!("{{{name}}}"), format!("${name}"));
            rules.push((escaped, name.to_owned()));
            rules.push((variable.clone(), variable));
            rules.push((name.to_owned(), number.to_string()));
        }
        let (mut filled, mut rest) = (Vec::new(), word.as_bytes());
        while !rest.is_empty() {
            let rule = rules.iter().find(|(from, _)| rest.starts_with(from.as_bytes()));
            let (length, text) = rule.map_or((1, &rest[..1]), |it| (it.0.len(), it.1.as_bytes()));
            filled.extend(text);
            rest = &rest[length..];
        }
        OsString::from_vec(filled)
    }
}
