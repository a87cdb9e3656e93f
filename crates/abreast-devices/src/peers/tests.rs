use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::*;
use crate::cluster::Rank;

const PATIENCE: Duration = Duration::from_secs(60);
const GLANCE: Duration = Duration::from_millis(1);

fn secrets([given, home, guessable]: [Option<u8>; 3]) -> Secrets {
    let key = |byte: Option<u8>| byte.map(|byte| [byte; 32]);
    Secrets {
        given: key(given),
        home: key(home),
        guessable: key(guessable),
        sources: String::new(),
    }
}

fn ours() -> Secrets {
    secrets([Some(1), None, None])
}

/// Takes turns between the two sides, until the rank has its answer.
fn knock(door: &mut Door, port: u16, secrets: Secrets, rank: usize, size: usize) -> Knocked {
    let mut knock = Knock::at(("127.0.0.1", port), secrets, rank, size)?;
    let (deadline, mut lead) = (Instant::now() + PATIENCE, None);
    loop {
        lead = lead.or_else(|| door.admit(GLANCE).unwrap());
        if let Some(star) = knock.enter(GLANCE)? {
            return Ok((lead, star));
        }
        assert!(Instant::now() < deadline);
    }
}
type Knocked = io::Result<(Option<Star>, Star)>;

fn job(size: usize) -> Vec<Star> {
    let mut door = Door::open(ours(), size, true).unwrap();
    let port = door.port().unwrap();
    let mut stars = Vec::new();
    for rank in (1..size).rev() {
        let (lead, star) = knock(&mut door, port, ours(), rank, size).unwrap();
        stars.push(star);
        stars.extend(lead);
    }
    stars.reverse();
    stars
}

/// The lead goes first, as it must have answered before the others have their result.
fn collect(stars: &mut [Star]) -> Vec<Result<Vec<Vec<u8>>, Broken>> {
    stars.iter_mut().map(|star| star.collect(PATIENCE).map(Option::unwrap)).collect()
}

#[test]
fn all_get_every_message_in_rank_order_even_after_a_round_that_was_given_up() {
    let mut stars = job(5);
    stars[2].post(b"early");
    assert_eq!(stars[2].collect(GLANCE), Ok(None));
    [0, 1, 3, 4].into_iter().for_each(|rank| stars[rank].post(b"late"));
    let messages = [vec![], vec![], vec![7; MESSAGE_BYTES], vec![7; MESSAGE_BYTES], vec![8]];
    stars.iter_mut().zip(&messages).for_each(|(star, message)| star.post(message));
    assert_eq!(collect(&mut stars), vec![Ok(messages.to_vec()); 5]);
}

#[test]
fn a_rank_that_has_gone_is_named() {
    let mut stars = job(3);
    stars.pop();
    stars.iter_mut().for_each(|star| star.post(b""));
    assert_eq!(stars.remove(0).collect(PATIENCE), Err(Broken::Closed(2)));
    assert_eq!(stars[0].collect(PATIENCE), Err(Broken::Closed(0)));
}

#[test]
fn strangers_are_refused_and_keep_nobody_out() {
    let lead = secrets([None, Some(2), Some(3)]);
    let mut door = Door::open(lead.clone(), 3, true).unwrap();
    let port = door.port().unwrap();
    let mut others: Vec<_> =
        (0..100).map(|_| TcpStream::connect(("127.0.0.1", port)).unwrap()).collect();
    others[99].write_all(&[0; 500]).unwrap();
    others[98].write_all(b"GET /").unwrap();
    let mut knock = |secrets, rank, size| knock(&mut door, port, secrets, rank, size);
    assert!(knock(lead.clone(), 2, 3).unwrap().0.is_none());

    let another_user = secrets([None, Some(9), Some(3)]);
    for (secrets, rank, size) in [
        (ours(), 1, 3),
        (another_user, 1, 3),
        (lead.clone(), 1, 4),
        (lead.clone(), 0, 3),
        (lead.clone(), 2, 3),
        (lead.clone(), 3, 3),
    ] {
        let refusal = knock(secrets, rank, size).err().map(|error| error.kind());
        assert_eq!(refusal, Some(ErrorKind::PermissionDenied), "rank {rank} of {size}");
    }
    assert!(knock(lead, 1, 3).unwrap().0.is_some());
    assert!(door.refused.is_some() && !door.has_guessed);
}

#[test]
fn the_lead_knows_when_a_rank_had_only_the_jobs_name() {
    let guessable = || secrets([None, None, Some(3)]);
    let mut door = Door::open(guessable(), 2, true).unwrap();
    let port = door.port().unwrap();
    assert!(knock(&mut door, port, guessable(), 1, 2).is_ok() && door.has_guessed);
}

#[test]
fn a_lead_without_the_secret_is_not_believed() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let door = ("127.0.0.1", listener.local_addr().unwrap().port());
    let mut knock = Knock::at(door, ours(), 1, 2).unwrap();
    let (mut lead, _) = listener.accept().unwrap();
    lead.write_all(&[5; 64]).unwrap();
    assert_eq!(knock.enter(PATIENCE).err().map(|e| e.kind()), Some(ErrorKind::PermissionDenied));
}

#[test]
fn a_frame_that_is_changed_or_repeated_on_its_way_is_not_delivered() {
    let changes: [fn(&mut Vec<u8>); 3] =
        [|frame| frame[4] ^= 1, |frame| frame[3] = 0x7f, |frame| frame.extend(frame.clone())];
    for (change, rounds) in changes.into_iter().zip([1, 1, 2]) {
        let mut door = Door::open(ours(), 2, true).unwrap();
        let relay = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = relay.local_addr().unwrap().port();
        let mut up = TcpStream::connect(("127.0.0.1", door.port().unwrap())).unwrap();
        let relay = thread::spawn(move || {
            let (mut down, _) = relay.accept().unwrap();
            let pass = |from: &mut TcpStream, to: &mut TcpStream, count, change: fn(&mut _)| {
                let mut bytes = vec![0; count];
                from.read_exact(&mut bytes).unwrap();
                change(&mut bytes);
                to.write_all(&bytes).unwrap();
            };
            pass(&mut up, &mut down, 32, |_| ());
            pass(&mut down, &mut up, 136, |_| ());
            pass(&mut up, &mut down, 32, |_| ());
            pass(&mut down, &mut up, 4 + 5 + 32, change);
            up
        });
        let (Some(mut lead), mut rank) = knock(&mut door, port, ours(), 1, 2).unwrap() else {
            panic!("the job is complete")
        };
        rank.post(b"hello");
        let _open = relay.join().unwrap();
        (0..rounds).for_each(|_| lead.post(b""));
        assert_eq!(lead.collect(PATIENCE), Err(Broken::Forged(1)));
    }
}

fn read(home: &std::path::Path, variables: &str, handed: Option<&str>) -> Secrets {
    let variables = format!("{variables} HOME={}", home.display());
    let get = |name: &str| {
        let mut pairs = variables.split_whitespace().filter_map(|pair| pair.split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
    };
    Secrets::read(&Rank::read(&get).unwrap(), handed, &get)
}

#[test]
fn the_jobs_name_serves_only_where_nothing_better_is_sure_to_be_shared() {
    const TORCHRUN: &str = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1";
    const MPI: &str = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2";
    const KEY: &str = "OMPI_MCA_orte_precondition_transports=1-2";
    let home = tempfile::tempdir().unwrap();
    let has = |variables: &[&str], handed| {
        read(home.path(), &variables.join(" "), handed).keys().map(|key| key.is_some())
    };
    assert_eq!(has(&[TORCHRUN], None), [false, true, true]);
    assert_eq!(has(&[TORCHRUN, KEY], None), [false, true, true]);
    assert_eq!(has(&[TORCHRUN, "LOCAL_WORLD_SIZE=2"], None), [false, true, false]);
    assert_eq!(has(&[TORCHRUN], Some("from Ray")), [true, true, false]);
    assert_eq!(has(&[MPI, KEY], None), [true, true, false]);
    assert_eq!(has(&[MPI, KEY, "ABREAST_SECRET=x"], None), [true, false, false]);
    let named = |id| read(home.path(), &format!("{TORCHRUN} TORCHELASTIC_RUN_ID={id}"), None);
    assert_ne!(named(1).guessable, named(2).guessable);

    let file = home::path(home.path());
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    assert!(named(1).home.is_none() && named(1).sources.contains("open to other users"));
}

#[test]
fn ranks_that_make_the_users_secret_at_once_get_the_same() {
    let home = tempfile::tempdir().unwrap();
    let (path, start) = (home::path(home.path()), std::sync::Barrier::new(8));
    let make = || {
        start.wait();
        home::HomeSecret::at(&path).unwrap().bytes
    };
    let made =
        thread::scope(|scope| [(); 8].map(|()| scope.spawn(make)).map(|t| t.join().unwrap()));
    assert!(made.iter().all(|bytes| *bytes == made[0]));
    assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
}
