use super::*;

const TWO: &str = "MDTRT_RANK=1 MDTRT_WORLD_SIZE=2 MDTRT_RENDEZVOUS=job";
const FOUR: &str = "RANK=2 WORLD_SIZE=4 MASTER_PORT=1";
const SPREAD: &str = "RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_PORT=1";

fn config(ranks: RankSource, members: &[u32]) -> WorldConfig {
    let members = Some(members.to_vec()).filter(|members| !members.is_empty());
    WorldConfig { ranks, members, ..WorldConfig::default() }
}

/// `expected` is a rank, or phrases of the error.
#[track_caller]
fn check(
    config: &WorldConfig,
    env: &str,
    (world_size, saved): (u32, Option<u32>),
    expected: std::result::Result<u32, &[&str]>,
) {
    let rank = Identity::new(config, Env::of(env)).and_then(|it| it.rank(world_size, saved));
    match (rank, expected) {
        (Err(error), Err(phrases)) => {
            assert!(phrases.iter().all(|phrase| error.to_string().contains(phrase)), "{error}");
        }
        (rank, expected) => assert_eq!(rank, Ok(expected.expect("an error"))),
    }
}

#[test]
fn the_launcher_and_the_engine_must_agree() {
    let world = &WorldConfig::default();
    check(world, TWO, (2, None), Ok(1));
    check(world, TWO, (2, Some(1)), Ok(1));
    check(world, TWO, (2, Some(0)), Err(&["shard of rank 0", "is rank 1", "rank{rank}.plan"]));
    check(world, TWO, (3, None), Err(&["world_size 3", "has 2 ranks", "mdtrt run -n 3"]));
    check(world, "", (2, Some(0)), Err(&["mdtrt run -n 2", "--skipInference"]));
}

#[test]
fn ranks_of_a_job_with_no_name_are_refused() {
    let phrases = ["has no name", "export MDTRT_RENDEZVOUS=", "mdtrt run -n 2"];
    for env in ["MDTRT_RANK=1 MDTRT_WORLD_SIZE=2", "RANK=1 WORLD_SIZE=2 MASTER_ADDR=localhost"] {
        check(&WorldConfig::default(), env, (2, None), Err(&phrases));
        check(&WorldConfig::default(), &format!("{env} MDTRT_RENDEZVOUS=a"), (2, None), Ok(1));
    }
    let given = config(RankSource::Given { rank: 1, size: 2 }, &[]);
    check(&given, "", (2, None), Err(&phrases));
    check(&WorldConfig { rendezvous: Some("a".into()), ..given }, "", (2, None), Ok(1));
}

#[test]
fn a_world_size_of_one_ignores_launchers() {
    for env in ["", TWO, "MDTRT_RANK=x", "MDTRT_RENDEZVOUS=a:b"] {
        check(&WorldConfig::default(), env, (1, Some(0)), Ok(0));
    }
}

#[test]
fn the_engine_gives_the_rank_to_threads_and_with_only_a_rendezvous() {
    for (ranks, env) in [(RankSource::Engine, FOUR), (RankSource::Launcher, "MDTRT_RENDEZVOUS=a")] {
        check(&config(ranks, &[]), env, (3, Some(1)), Ok(1));
        check(&config(ranks, &[]), env, (3, None), Err(&["`rank` is -1", "mdtrt run -n 3"]));
    }
}

#[test]
fn a_given_rank_overrides_the_launcher() {
    let given = |rank, size| config(RankSource::Given { rank, size }, &[]);
    check(&given(0, 3), TWO, (3, None), Ok(0));
    check(&given(3, 3), "", (3, None), Err(&["rank 3 of 3"]));
    check(&given(0, 4097), "", (1, None), Err(&["1 to 4096"]));
}

#[test]
fn members_bind_logical_ranks_to_part_of_a_job() {
    let part = |members| config(RankSource::Launcher, members);
    check(&part(&[3, 2]), FOUR, (2, Some(1)), Ok(1));
    check(&part(&[2, 3]), SPREAD, (2, None), Ok(0));
    check(&part(&[0, 1]), FOUR, (2, None), Err(&["rank 2", "[0, 1]"]));
    check(&part(&[2, 4]), FOUR, (2, None), Err(&["rank 4", "only 4 ranks"]));
    check(&part(&[2, 2]), FOUR, (2, None), Err(&["rank 2 twice"]));
    check(&part(&[2, 3]), FOUR, (4, None), Err(&["world_size 4", "2 members"]));
}

#[test]
fn several_machines_need_an_address_and_a_secret() {
    let table: [(_, std::result::Result<_, &[_]>); 6] = [
        ("", Err(&["spans machines", RENDEZVOUS, SECRET])),
        ("MDTRT_RENDEZVOUS=name MDTRT_SECRET=s", Err(&["spans machines"])),
        ("MDTRT_RENDEZVOUS=a:1", Err(&["a:1", SECRET])),
        ("MDTRT_RENDEZVOUS=a:65536 MDTRT_SECRET=s", Err(&[RENDEZVOUS, "a:65536"])),
        ("MDTRT_RENDEZVOUS=a:0 MDTRT_SECRET=s", Err(&["port above 0"])),
        ("MDTRT_RENDEZVOUS=[::1]:1 MDTRT_SECRET=s", Ok(2)),
    ];
    for (env, expected) in table {
        check(&WorldConfig::default(), &format!("{SPREAD} {env}"), (4, None), expected);
    }
}

#[test]
fn a_printed_configuration_leaves_out_the_secret() {
    let config = WorldConfig { secret: Some("sesame".into()), ..WorldConfig::default() };
    assert!(!format!("{config:?}").contains("sesame"));
}
