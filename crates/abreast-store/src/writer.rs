//! Saves in the background, one checkpoint at a time.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use crate::receipt::Receipt;
use crate::{Result, State, Store, Value};

/// Writes to a [`Store`] on a thread of its own, which lives only while there is work.
///
/// Dropping it waits for the save in progress and discards its result, so end with
/// [`wait`](Self::wait).
#[derive(Debug)]
pub struct Writer {
    store: Arc<Mutex<Store>>,
    saving: Option<JoinHandle<Result<PathBuf>>>,
    receipt: Arc<Mutex<Receipt>>,
}

impl Writer {
    /// Takes over a store.
    pub fn new(store: Store) -> Self {
        Self { store: Arc::new(Mutex::new(store)), saving: None, receipt: Arc::default() }
    }

    /// Starts to save `state`. An earlier save is waited for first, and its error is returned.
    pub fn save(&mut self, state: State) -> Result<()> {
        self.wait()?;
        self.receipt = Arc::default();
        let (store, receipt) = (Arc::clone(&self.store), Arc::clone(&self.receipt));
        let save = move || {
            let path = store.lock().unwrap_or_else(PoisonError::into_inner).save(&state)?;
            receipt.lock().unwrap_or_else(PoisonError::into_inner).belongs_to(&path);
            Ok(path)
        };
        self.saving = Some(thread::spawn(save));
        Ok(())
    }

    /// Adds plain values to the receipt of the last save, without waiting for that save.
    pub fn note(&self, entry: &Value) {
        self.receipt.lock().unwrap_or_else(PoisonError::into_inner).add(entry);
    }

    /// Like [`wait`](Self::wait), but returns `None` at once while a save is in progress.
    pub fn poll(&mut self) -> Result<Option<PathBuf>> {
        match &self.saving {
            Some(saving) if saving.is_finished() => self.wait(),
            _ => Ok(None),
        }
    }

    /// Waits for the last save. Returns its path, or `None` if that has been returned before.
    pub fn wait(&mut self) -> Result<Option<PathBuf>> {
        let Some(saving) = self.saving.take() else { return Ok(None) };
        saving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(Some)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(saving) = self.saving.take() {
            let _ = saving.join();
        }
    }
}
