"""What operators see of a worker: its metrics, and a log line for each call."""
