use std::collections::BTreeSet;

use mdtrt_plugins::operations;

const MANUAL: &str = include_str!("../../../docs/plugins.md");

/// The rows of the manual's table whose header starts with `start`.
fn rows(start: &str) -> impl Iterator<Item = &'static str> {
    let from_header = MANUAL.lines().skip_while(move |line| !line.starts_with(start));
    from_header.skip(2).take_while(|line| line.starts_with('|'))
}

#[test]
fn the_field_table_is_true() {
    let expected = operations().iter().flat_map(|op| op.fields()).map(|field| {
        let default = field.default().unwrap_or("**required**".into());
        format!("| `{}` | {} | {} | {default} |", field.name, field.meaning, field.accepts())
    });
    let expected: BTreeSet<_> = expected.collect();
    let table = Vec::from_iter(expected.clone()).join("\n");
    assert!(expected == rows("| Field |").map(String::from).collect(), "it should hold:\n{table}");
}

#[test]
fn the_plugin_table_names_each_plugins_own_fields() {
    assert_eq!(rows("| Plugin |").count(), operations().len());
    for (row, op) in rows("| Plugin |").zip(operations()) {
        let own =
            op.own_fields().map(|field| format!("`{}`", field.name)).collect::<Vec<_>>().join(", ");
        let start = format!("| `{}` |", op.name());
        let end = if own.is_empty() { "| |".into() } else { format!("| {own} |") };
        assert!(row.starts_with(&start) && row.ends_with(&end), "expected {start} ... {end}");
    }
}
