//! A TCP connection that never blocks: what can't be sent or isn't wanted yet waits in memory.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

#[derive(Debug)]
pub struct Wire {
    stream: TcpStream,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    is_closed: bool,
}

impl Wire {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        // Or a firewall may forget it while one rank works alone.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(60))?;
        Ok(Self { stream, inbox: Vec::new(), outbox: Vec::new(), is_closed: false })
    }

    /// The next `count` bytes, if they have all come. No more than those are ever read.
    pub fn take(&mut self, count: usize) -> Option<Vec<u8>> {
        let missing = count.saturating_sub(self.inbox.len()) as u64;
        match (&self.stream).take(missing).read_to_end(&mut self.inbox) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.is_closed |= self.inbox.len() < count,
        }
        (self.inbox.len() >= count).then(|| std::mem::take(&mut self.inbox))
    }

    /// Whether what [`Self::take`] has asked for will never come.
    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    pub fn send(&mut self, parts: &[&[u8]]) {
        parts.iter().for_each(|part| self.outbox.extend_from_slice(part));
        self.flush();
    }

    /// Whether nothing is left to send. If the peer has gone, the next read tells.
    pub fn flush(&mut self) -> bool {
        while !self.outbox.is_empty() {
            match self.stream.write(&self.outbox) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return false,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => self.outbox.clear(),
            }
        }
        true
    }

    /// What to wait for, if anything: room for what is unsent, and bytes if they are `awaited`.
    pub fn interest(&self, awaited: bool) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, awaited);
        flags.set(PollFlags::OUT, !self.outbox.is_empty());
        (!flags.is_empty()).then(|| PollFd::new(&self.stream, flags))
    }
}

/// Waits for any of `interests`. False once `deadline` has passed, or after a signal.
pub fn wait<'a>(interests: impl IntoIterator<Item = PollFd<'a>>, deadline: Instant) -> bool {
    let left = deadline.checked_duration_since(Instant::now());
    let Some(Ok(left)) = left.map(Timespec::try_from) else { return false };
    poll(&mut Vec::from_iter(interests), Some(&left)).is_ok_and(|ready| ready > 0)
}
