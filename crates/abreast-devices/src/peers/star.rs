//! Gives every rank each rank's message, in two hops however many there are: up to the lead, and
//! down again. A ring takes as many hops as it has ranks.
//!
//! A frame is signed for its link, its direction and its place in their order, so it cannot be
//! forged, changed or replayed. Only its length, which is bounded, is read before that is checked.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use blake3::{Hash, Hasher, OUT_LEN};

use super::Key;
use super::wire::{Wire, wait};

/// The longest message.
pub const MESSAGE_BYTES: usize = 2048;
const LENGTH_BYTES: usize = size_of::<u32>();
/// In place of a length: the same message as the rank before. Ranks mostly say the same.
const DITTO: u32 = u32::MAX;

/// Why the ranks can swap no more messages, with the rank at the far end of the link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Broken {
    /// The connection has closed.
    #[error("has ended")]
    Closed(usize),
    /// A frame was not signed by that rank.
    #[error("seems to have sent what it did not sign")]
    Forged(usize),
}

/// One direction of a link.
struct Signer {
    key: Key,
    frames: u64,
}

impl Signer {
    fn sign(&mut self, digest: &Hash) -> Hash {
        self.frames += 1;
        let mut hasher = Hasher::new_keyed(&self.key);
        hasher.update(&self.frames.to_le_bytes()).update(digest.as_bytes()).finalize()
    }
}

/// A connection whose far end has proved itself.
pub(super) struct Link {
    wire: Wire,
    sent: Signer,
    received: Signer,
    /// Of the frame that is on its way.
    length: Option<usize>,
    frame: Option<Vec<u8>>,
}

impl Link {
    pub(super) fn new(wire: Wire, sent: Key, received: Key) -> Self {
        let [sent, received] = [sent, received].map(|key| Signer { key, frames: 0 });
        Self { wire, sent, received, length: None, frame: None }
    }

    fn send(&mut self, body: &[u8], digest: &Hash) {
        let length = (body.len() as u32).to_le_bytes();
        self.wire.send(&[&length, body, self.sent.sign(digest).as_bytes()]);
    }

    /// Whether the next frame from `rank` is here.
    fn receive(&mut self, rank: usize, most_bytes: usize) -> Result<bool, Broken> {
        if self.frame.is_none() && self.length.is_none() {
            let bytes = self.wire.take(LENGTH_BYTES).and_then(|bytes| bytes.try_into().ok());
            self.length = bytes.map(|bytes| u32::from_le_bytes(bytes) as usize);
        }
        if let Some(length) = self.length {
            if length > most_bytes {
                return Err(Broken::Forged(rank));
            }
            if let Some(mut body) = self.wire.take(length + OUT_LEN) {
                let signature = body.split_off(length);
                if self.received.sign(&blake3::hash(&body)) != *signature {
                    return Err(Broken::Forged(rank));
                }
                (self.length, self.frame) = (None, Some(body));
            }
        }
        if self.wire.is_closed() { Err(Broken::Closed(rank)) } else { Ok(self.frame.is_some()) }
    }
}

/// A rank's links: the lead's to every other rank, or another's to the lead.
pub struct Star {
    rank: usize,
    size: usize,
    links: Vec<Link>,
    /// This rank's messages in the rounds that are not over. Ctrl-C may leave one behind.
    posted: VecDeque<Vec<u8>>,
    latest: Vec<Vec<u8>>,
    broken: Option<Broken>,
}

impl Star {
    pub(super) fn new(rank: usize, size: usize, links: Vec<Link>) -> Self {
        Self { rank, size, links, posted: VecDeque::new(), latest: Vec::new(), broken: None }
    }

    /// Begins a round.
    ///
    /// # Panics
    ///
    /// If `message` is longer than [`MESSAGE_BYTES`].
    pub fn post(&mut self, message: &[u8]) {
        assert!(message.len() <= MESSAGE_BYTES, "a message of {} bytes", message.len());
        if self.rank > 0 {
            self.links[0].send(message, &blake3::hash(message));
        }
        self.posted.push_back(message.to_vec());
    }

    /// Waits up to `patience` for the messages of the last round begun, in rank order.
    pub fn collect(&mut self, patience: Duration) -> Result<Option<Vec<Vec<u8>>>, Broken> {
        let deadline = Instant::now() + patience;
        loop {
            self.broken = self.broken.or_else(|| self.advance().err());
            self.broken.map_or(Ok(()), Err)?;
            let unsent = self.links.iter_mut().filter_map(|l| (!l.wire.flush()).then_some(()));
            if unsent.count() == 0 && self.posted.is_empty() {
                return Ok(Some(std::mem::take(&mut self.latest)));
            }
            // One link at a time: all are needed, and most will have spoken by the time it has.
            let silent = self.links.iter().position(|link| link.frame.is_none());
            let awaited = silent.filter(|_| !self.posted.is_empty());
            let links = self.links.iter().enumerate();
            if !wait(links.filter_map(|(at, l)| l.wire.interest(Some(at) == awaited)), deadline) {
                return Ok(None);
            }
        }
    }

    /// Ends the rounds for which all has come.
    fn advance(&mut self) -> Result<(), Broken> {
        let (first, most_bytes) = match self.rank {
            0 => (1, MESSAGE_BYTES),
            _ => (0, self.size * (LENGTH_BYTES + MESSAGE_BYTES)),
        };
        while !self.posted.is_empty() {
            for (rank, link) in (first..).zip(&mut self.links) {
                if !link.receive(rank, most_bytes)? {
                    return Ok(());
                }
            }
            let own = self.posted.pop_front();
            let mut frames = self.links.iter_mut().filter_map(|link| link.frame.take());
            if self.rank == 0 {
                self.latest = own.into_iter().chain(frames).collect();
                let body = encode(&self.latest);
                let digest = blake3::hash(&body);
                self.links.iter_mut().for_each(|link| link.send(&body, &digest));
            } else {
                let messages = frames.next().and_then(|body| decode(&body, self.size));
                self.latest = messages.ok_or(Broken::Forged(0))?;
            }
        }
        Ok(())
    }
}

fn encode(messages: &[Vec<u8>]) -> Vec<u8> {
    let mut body = Vec::new();
    for (rank, message) in messages.iter().enumerate() {
        if rank > 0 && *message == messages[rank - 1] {
            body.extend(DITTO.to_le_bytes());
        } else {
            body.extend((message.len() as u32).to_le_bytes());
            body.extend(message);
        }
    }
    body
}

fn decode(mut body: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let mut messages: Vec<Vec<u8>> = Vec::with_capacity(size);
    for _ in 0..size {
        let length = u32::from_le_bytes(body.split_off(..LENGTH_BYTES)?.try_into().ok()?);
        messages.push(match length {
            DITTO => messages.last()?.clone(),
            length => body.split_off(..length as usize)?.to_vec(),
        });
    }
    Some(messages)
}
