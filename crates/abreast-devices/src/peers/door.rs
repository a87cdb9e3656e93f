//! How a rank and the lead prove to each other that they belong to one job.
//!
//! The lead sends a random challenge. The rank answers with its own, its number, and a keyed hash
//! of these for each of its keys. The lead replies with another hash, under the best key that both
//! have. All three messages have a fixed length, and the number is not looked at before a hash fits.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use blake3::{Hash, Hasher, KEY_LEN};
use rustix::event::{PollFd, PollFlags};

use super::star::{Link, Star};
use super::wire::{Wire, wait};
use super::{Key, Secrets, random};
use crate::machine;

const CLAIM_BYTES: usize = KEY_LEN + size_of::<u64>();
const ANSWER_BYTES: usize = CLAIM_BYTES + 3 * KEY_LEN;
const REFUSAL: Key = [0; KEY_LEN];
/// So many may stand at the door in silence, beside the ranks. Then the earliest makes way.
const MOST_STRANGERS: usize = 64;
const CONNECTING: Duration = Duration::from_secs(2);

/// What both sides have seen of one attempt. No hash of it fits another attempt, or another role.
struct Transcript<'a> {
    challenge: &'a [u8],
    claim: &'a [u8],
    size: usize,
}

impl Transcript<'_> {
    fn hash(&self, key: &Key, role: &str) -> Hash {
        let mut hasher = Hasher::new_keyed(key);
        hasher.update(self.challenge).update(self.claim).update(&(self.size as u64).to_le_bytes());
        hasher.update(role.as_bytes()).finalize()
    }

    fn link(&self, wire: Wire, key: &Key, [sent, received]: [&str; 2]) -> Link {
        Link::new(wire, self.hash(key, sent).into(), self.hash(key, received).into())
    }
}

struct Caller {
    wire: Wire,
    from: IpAddr,
    challenge: Key,
}

/// Where the lead admits the other ranks. It closes when it is dropped.
pub struct Door {
    listener: TcpListener,
    secrets: Secrets,
    size: usize,
    callers: VecDeque<Caller>,
    admitted: BTreeMap<usize, Link>,
    /// The address of the first caller that was refused.
    pub refused: Option<IpAddr>,
    /// Whether a rank has come in on no more than the job's name.
    pub has_guessed: bool,
}

impl Door {
    /// Listens on a free port for a job of `size` ranks, on loopback alone if it `is_local`.
    pub fn open(secrets: Secrets, size: usize, is_local: bool) -> io::Result<Self> {
        let listener = match is_local {
            true => TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?,
            false => {
                on_both_families().or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 0)))?
            }
        };
        rustix::net::listen(&listener, i32::MAX)?; // All ranks may come at once.
        listener.set_nonblocking(true)?;
        let (callers, admitted) = Default::default();
        Ok(Self { listener, secrets, size, callers, admitted, refused: None, has_guessed: false })
    }

    /// Its port.
    pub fn port(&self) -> io::Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    /// The ranks that have not come yet.
    pub fn absent(&self) -> Vec<usize> {
        (1..self.size).filter(|rank| !self.admitted.contains_key(rank)).collect()
    }

    /// Answers the door for up to `patience`. Returns the star once all ranks are in.
    pub fn admit(&mut self, patience: Duration) -> io::Result<Option<Star>> {
        let deadline = Instant::now() + patience;
        loop {
            if let Ok((stream, from)) = self.listener.accept()
                && let Ok(mut wire) = Wire::new(stream)
            {
                let challenge = random()?;
                wire.send(&[&challenge]);
                self.callers.push_back(Caller { wire, from: from.ip().to_canonical(), challenge });
            }
            if self.callers.len() > self.size + MOST_STRANGERS {
                self.callers.pop_front();
            }
            for mut caller in std::mem::take(&mut self.callers) {
                match caller.wire.take(ANSWER_BYTES) {
                    Some(answer) => self.judge(caller, &answer),
                    None if caller.wire.is_closed() => {}
                    None => self.callers.push_back(caller),
                }
            }
            if self.admitted.len() + 1 == self.size {
                let links = std::mem::take(&mut self.admitted).into_values().collect();
                return Ok(Some(Star::new(0, self.size, links)));
            }
            let callers = self.callers.iter().filter_map(|caller| caller.wire.interest(true));
            if !wait(callers.chain([PollFd::new(&self.listener, PollFlags::IN)]), deadline) {
                return Ok(None);
            }
        }
    }

    fn judge(&mut self, Caller { mut wire, from, challenge }: Caller, answer: &[u8]) {
        let (claim, proofs) = answer.split_at(CLAIM_BYTES);
        let transcript = Transcript { challenge: &challenge, claim, size: self.size };
        let mut secrets = self.secrets.clone();
        // On the lead's own machine, whoever can't read the user's file is another user.
        secrets.guessable.take_if(|_| secrets.home.is_some() && is_own(from));
        let mut pairs = secrets.keys().into_iter().zip(proofs.chunks(KEY_LEN));
        // A `Hash` compares in constant time.
        let fits = |key: &Key, proof: &[u8]| transcript.hash(key, "rank") == *proof;
        let proven = pairs.find_map(|(key, proof)| key.filter(|key| fits(key, proof)));
        let seat = proven.and_then(|key| {
            let rank = usize::try_from(u64::from_le_bytes(*claim.last_chunk()?)).ok()?;
            let is_free = (1..self.size).contains(&rank) && !self.admitted.contains_key(&rank);
            is_free.then_some((rank, key))
        });
        let Some((rank, key)) = seat else {
            self.refused.get_or_insert(from);
            return wire.send(&[&REFUSAL]);
        };
        self.has_guessed |= Some(key) == secrets.guessable;
        wire.send(&[transcript.hash(&key, "lead").as_bytes()]);
        self.admitted.insert(rank, transcript.link(wire, &key, ["down", "up"]));
    }
}

/// A rank's attempt to be admitted.
pub struct Knock {
    wire: Option<Wire>,
    secrets: Secrets,
    place: (usize, usize),
    /// The lead's challenge and this rank's claim, once that is made.
    said: Option<(Vec<u8>, Vec<u8>)>,
}

impl Knock {
    /// Connects to the lead's door, as `rank` of `size`.
    pub fn at(door: (&str, u16), secrets: Secrets, rank: usize, size: usize) -> io::Result<Self> {
        let mut ends: Vec<_> = door.to_socket_addrs()?.collect();
        ends.sort_by_key(SocketAddr::is_ipv6);
        let mut stream = Err(ErrorKind::AddrNotAvailable.into());
        for end in &ends {
            stream = stream.or_else(|_| TcpStream::connect_timeout(end, CONNECTING));
        }
        Ok(Self { wire: Some(Wire::new(stream?)?), secrets, place: (rank, size), said: None })
    }

    /// Waits up to `patience` to be admitted. It is `PermissionDenied` if either proof fails.
    pub fn enter(&mut self, patience: Duration) -> io::Result<Option<Star>> {
        let (deadline, (rank, size)) = (Instant::now() + patience, self.place);
        let mut wire = self.wire.take().ok_or(ErrorKind::NotConnected)?;
        loop {
            wire.flush();
            match (wire.take(KEY_LEN), &self.said) {
                (Some(challenge), None) => {
                    let claim = [&random()?[..], &(rank as u64).to_le_bytes()].concat();
                    let transcript = Transcript { challenge: &challenge, claim: &claim, size };
                    let prove = |key: Key| transcript.hash(&key, "rank").into();
                    let proofs = self.secrets.keys().map(|key| key.map_or(REFUSAL, prove));
                    wire.send(&[&claim, proofs.as_flattened()]);
                    self.said = Some((challenge, claim));
                }
                (Some(proof), Some((challenge, claim))) => {
                    let transcript = Transcript { challenge, claim, size };
                    let mut keys = self.secrets.keys().into_iter().flatten();
                    let key = keys.find(|key| transcript.hash(key, "lead") == *proof);
                    let key = key.ok_or(ErrorKind::PermissionDenied)?;
                    let link = transcript.link(wire, &key, ["up", "down"]);
                    return Ok(Some(Star::new(rank, size, vec![link])));
                }
                (None, _) if wire.is_closed() => return Err(ErrorKind::ConnectionReset.into()),
                (None, _) if wait(wire.interest(true), deadline) => {}
                (None, _) => {
                    self.wire = Some(wire);
                    return Ok(None);
                }
            }
        }
    }
}

fn on_both_families() -> io::Result<TcpListener> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

    let socket = socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ipv6_v6only(&socket, false)?;
    bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0)))?;
    Ok(socket.into())
}

/// Whether this machine has that address. Towards such a one it sends from that very address.
fn is_own(address: IpAddr) -> bool {
    address.is_loopback() || machine::address_towards(&address.to_string()) == address
}
