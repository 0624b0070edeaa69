"""The worker's side of a loan."""
