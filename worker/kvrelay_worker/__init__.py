"""The worker: one process with one model."""
