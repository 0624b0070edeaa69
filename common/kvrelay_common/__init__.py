"""What the coordinator and the worker both need."""
