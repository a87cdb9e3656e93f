//! Tells a lost machine from a slow one, by the TCP connections that a library such as Gloo opens.
//!
//! A cut link closes nothing, so Gloo alone would wait for ever. With keep-alive probes the kernel
//! gives up such a connection. The peer's kernel answers the probes, whatever its script is doing,
//! so a worker that is merely busy or stopped is never taken for lost.

use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt;

/// The connections to the other workers. Copies are kept, as Gloo closes all if one fails.
#[derive(Debug)]
pub struct Connections {
    patience_seconds: u32,
    earlier: BTreeMap<String, RawFd>,
    /// Each with its ends as the far side sees them.
    unnamed: Vec<(TcpStream, String)>,
    by_rank: BTreeMap<usize, TcpStream>,
}

impl Connections {
    /// For those that are opened from now on. A link that is down for this long counts as lost.
    pub fn expect(patience_seconds: u32) -> io::Result<Self> {
        let earlier = open_sockets()?;
        Ok(Self { patience_seconds, earlier, unnamed: Vec::new(), by_rank: BTreeMap::new() })
    }

    /// Takes those that have been opened, and returns what the others need for [`Self::name`].
    pub fn adopt(&mut self) -> io::Result<String> {
        let mut ends = String::new();
        for (name, descriptor) in open_sockets()? {
            if !self.earlier.contains_key(&name)
                && let Ok((connection, [here, there])) = connection(descriptor)
            {
                ends += &format!("{here} {there}\n");
                self.unnamed.push((connection, format!("{there} {here}")));
            }
        }
        Ok(ends)
    }

    /// Finds the worker at the far end of each, from every worker's `ends`, and watches it.
    pub fn name(&mut self, ends: &[String]) -> io::Result<()> {
        let interval = Duration::from_secs((self.patience_seconds / 6).clamp(1, 60).into());
        for (connection, wanted) in std::mem::take(&mut self.unnamed) {
            // If no worker has it, another thread of the script has opened it.
            if let Some(rank) = ends.iter().position(|own| own.lines().any(|pair| pair == wanted)) {
                sockopt::set_socket_keepalive(&connection, true)?;
                sockopt::set_tcp_keepidle(&connection, interval)?;
                sockopt::set_tcp_keepintvl(&connection, interval)?;
                let patience_millis = self.patience_seconds.saturating_mul(1000);
                sockopt::set_tcp_user_timeout(&connection, patience_millis)?;
                self.by_rank.insert(rank, connection);
            }
        }
        Ok(())
    }

    /// What has become of each worker that cannot be reached, by rank. Completes "worker 2 ...".
    pub fn lost(&self) -> BTreeMap<usize, String> {
        let fate = |(&rank, connection)| {
            let mut polled = [PollFd::new(connection, PollFlags::RDHUP)];
            poll(&mut polled, Some(&Timespec::default())).ok().filter(|&ready| ready > 0)?;
            let mut fate = "has ended".to_owned();
            // Not closed by the peer, but reset or given up.
            if polled[0].revents() != PollFlags::RDHUP {
                fate +=
                    &format!(", or the link to it has been down for {} s", self.patience_seconds);
            }
            Some((rank, fate))
        };
        self.by_rank.iter().filter_map(fate).collect()
    }
}

/// This process's sockets, each with a descriptor.
fn open_sockets() -> io::Result<BTreeMap<String, RawFd>> {
    let socket = |entry: fs::DirEntry| {
        let name = fs::read_link(entry.path()).ok()?.into_os_string().into_string().ok()?;
        let descriptor = entry.file_name().to_str()?.parse().ok()?;
        name.starts_with("socket:").then_some((name, descriptor))
    };
    Ok(fs::read_dir("/proc/self/fd")?.flatten().filter_map(socket).collect())
}

/// A copy of a connected TCP socket, with its near and its far end.
#[allow(unsafe_code)]
fn connection(descriptor: RawFd) -> io::Result<(TcpStream, [String; 2])> {
    // SAFETY: It is only duplicated, which fails with no other effect if it has been closed.
    let copy = TcpStream::from(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?);
    // Without an IPv6 scope, which differs between machines.
    let words = |end: SocketAddr| format!("{}:{}", end.ip(), end.port());
    let ends = [copy.local_addr()?, copy.peer_addr()?].map(words);
    Ok((copy, ends))
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Shutdown, TcpListener};

    use super::*;

    #[test]
    fn a_peer_is_lost_once_it_closes_and_not_for_having_spoken() {
        let door = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut near = TcpStream::connect(door.local_addr().unwrap()).unwrap();
        let mut connections = Connections::expect(30).unwrap();
        let (mut far, _) = door.accept().unwrap();
        let own = connections.adopt().unwrap();
        let theirs = format!("{} {}", near.local_addr().unwrap(), near.peer_addr().unwrap());
        connections.name(&[own, theirs]).unwrap();
        assert_eq!(sockopt::tcp_user_timeout(&far), Ok(30_000));

        near.write_all(b"!").unwrap();
        far.peek(&mut [0]).unwrap();
        assert!(connections.lost().is_empty());
        near.shutdown(Shutdown::Write).unwrap();
        far.read_to_end(&mut Vec::new()).unwrap();
        assert_eq!(connections.lost(), [(1, "has ended".to_owned())].into());
    }
}
