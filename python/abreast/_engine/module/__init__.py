"""The boundary: where a call of a model begins and ends, and where its batch is cut."""
