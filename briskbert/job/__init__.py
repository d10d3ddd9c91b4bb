"""The road of a run: options, checkpoint, data and model; then a session, a loop, and the run folder."""
