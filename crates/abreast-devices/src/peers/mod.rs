//! Connects the ranks of a job to its lead, so that only those who know its secret are heard.
//!
//! The lead opens a [`Door`], and each other rank makes a [`Knock`] at it. The two prove to each
//! other that they have one of the same [`Secrets`], without sending it. What results is a
//! [`Star`], through which the ranks swap short messages. Each is signed, though not hidden.
//!
//! No call waits for longer than it is told to, and any may be repeated until it has its result.
//! So the caller keeps the deadline, and can hear Ctrl-C in between.

mod door;
mod home;
mod secrets;
mod star;
#[cfg(test)]
mod tests;
mod wire;

pub use door::{Door, Knock};
pub use secrets::{SECRET_VARIABLE, Secrets};
pub use star::{Broken, MESSAGE_BYTES, Star};

/// A key, or a number that is used once.
type Key = [u8; blake3::KEY_LEN];

fn random() -> std::io::Result<Key> {
    let mut key = Key::default();
    // Up to 256 bytes always come whole.
    rustix::rand::getrandom(&mut key, rustix::rand::GetRandomFlags::empty())?;
    Ok(key)
}
