//! Whether engines fit together. They are compared as sets of layers: a file keeps no order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use mdtrt_plugins::LayerSpec;

use super::Engine;

/// What is wrong with one engine alone, or with several as the ranks of one model.
pub(super) fn problems(engines: &[Engine]) -> Vec<String> {
    let mixed: Vec<_> = engines.iter().filter_map(mixed_ranks).collect();
    if engines.len() == 1 || !mixed.is_empty() {
        return mixed;
    }
    match world_size(engines).and_then(|size| by_rank(engines, size)) {
        Ok(ranks) => mismatches(&ranks),
        Err(problem) => vec![problem],
    }
}

fn saved_ranks(engine: &Engine) -> BTreeSet<u32> {
    engine.layers.iter().filter_map(LayerSpec::rank).collect()
}

fn mixed_ranks(engine: &Engine) -> Option<String> {
    let (path, ranks) = (&engine.path, saved_ranks(engine));
    (ranks.len() > 1).then(|| format!("{path} has layers of ranks {ranks:?}; give all one `rank`"))
}

fn world_size(engines: &[Engine]) -> Result<u32, String> {
    let mut sizes = engines
        .iter()
        .flat_map(|engine| engine.layers.iter().map(|layer| (&engine.path, layer.world_size())));
    let (path, size) =
        sizes.next().ok_or("none of the files has an mdtrt collective; check the paths")?;
    match sizes.find(|(_, other)| *other != size) {
        None => Ok(size),
        Some((other_path, other)) => Err(format!(
            "{path} has world_size {size} but {other_path} has world_size {other}; use the engines \
             of one build"
        )),
    }
}

/// Each rank's engine. Those that save no rank take the free ranks in order.
fn by_rank(engines: &[Engine], world_size: u32) -> Result<Vec<&Engine>, String> {
    let (mut ranks, mut unranked) = (BTreeMap::new(), Vec::new());
    for engine in engines {
        let Some(rank) = saved_ranks(engine).pop_first() else {
            unranked.push(engine);
            continue;
        };
        if let Some(first) = ranks.insert(rank, engine) {
            let (first, second) = (&first.path, &engine.path);
            return Err(format!("{first} and {second} are both rank {rank}; give each rank once"));
        }
    }
    let free: Vec<_> = (0..world_size).filter(|rank| !ranks.contains_key(rank)).collect();
    if unranked.len() > free.len() {
        let count = engines.len();
        return Err(format!("{count} engines for world_size {world_size}; give each rank once"));
    }
    // An engine that any rank may run also serves the ranks that are left over.
    let spare = unranked.last().copied().filter(|engine| !engine.layers.is_empty());
    let mut unranked = unranked.into_iter();
    for rank in free {
        let missing =
            || format!("no engine for rank {rank} of world_size {world_size}; give all of them");
        ranks.insert(rank, unranked.next().or(spare).ok_or_else(missing)?);
    }
    Ok(ranks.into_values().collect())
}

/// What all members' layers must share. Names may differ, if the tags are equal.
fn identity(layer: &LayerSpec) -> String {
    format!("{} {:?}", call_name(layer), layer.shared_fields().collect::<Vec<_>>())
}

/// A `Send` and its `Recv` are one call.
fn call_name(layer: &LayerSpec) -> &'static str {
    layer.operation().end().map_or(layer.operation().name(), |_| "Send or Recv")
}

fn mismatches(ranks: &[&Engine]) -> Vec<String> {
    // For each distinct collective, the layers that each rank has of it.
    let mut holders: BTreeMap<String, HashMap<usize, Vec<&LayerSpec>>> = BTreeMap::new();
    for (rank, engine) in ranks.iter().enumerate() {
        for layer in &engine.layers {
            if let Err(error) = layer.check_end(rank as u32) {
                return vec![format!("{}: {}: {error}", engine.path, layer.title())];
            }
            holders.entry(identity(layer)).or_default().entry(rank).or_default().push(layer);
        }
    }
    let who = |rank: usize| format!("rank {rank} ({})", ranks[rank].path);
    let mut problems = BTreeMap::new();
    for held in holders.values() {
        let most = held.iter().min_by_key(|&(rank, layers)| (usize::MAX - layers.len(), rank));
        let Some((&holder, layers)) = most else { continue };
        let (title, group) = (layers[0].title(), layers[0].group());
        for &rank in held.keys().filter(|&&rank| group.position(rank as u32).is_none()) {
            let (who, group) = (who(rank), group.ranks());
            let problem = format!(
                "{who} has {title} but is not in its group {group:?}; list the engines in order of \
                 rank, or set `rank` in them"
            );
            problems.insert((layers[0].name(), Some(rank)), problem);
        }
        for member in group.members().iter().map(|&member| member as usize) {
            let theirs = held.get(&member).map_or(&[][..], Vec::as_slice);
            let unmatched = |layer: &&&LayerSpec| theirs.iter().all(|it| it.name() != layer.name());
            let Some(layer) = layers.iter().find(unmatched).filter(|_| theirs.len() < layers.len())
            else {
                continue;
            };
            let (title, holder, member_name) = (layer.title(), who(holder), who(member));
            match ranks[member].layers.iter().find(|it| it.name() == layer.name()) {
                // Each side would report the other, so a difference is keyed by the name alone.
                Some(other) => problems.entry((layer.name(), None)).or_insert_with(|| {
                    let (ours, theirs) = (difference(layer, other), difference(other, layer));
                    format!(
                        "{title} has {ours} on {holder} but {theirs} on {member_name}; make them \
                         equal"
                    )
                }),
                None => problems.entry((layer.name(), Some(member))).or_insert_with(|| {
                    let title = match layer.operation().end() {
                        Some(_) => format!("the other end of {title}"),
                        None => title.to_string(),
                    };
                    format!(
                        "{member_name} lacks {title}, which {holder} has; if nothing reads its \
                         output on that rank, the builder dropped it: chain it, as \
                         `python -m mdtrt.onnx` does"
                    )
                }),
            };
        }
    }
    problems.into_values().collect()
}

/// What `layer` has that `other` does not.
fn difference(layer: &LayerSpec, other: &LayerSpec) -> String {
    if call_name(layer) != call_name(other) {
        return format!("operation {}", layer.operation().name());
    }
    let differing = layer.shared_fields().zip(other.shared_fields()).filter(|(a, b)| a != b);
    differing.map(|((name, value), _)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}
