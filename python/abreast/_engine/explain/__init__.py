"""What the engine tells the user and the record of the run."""
