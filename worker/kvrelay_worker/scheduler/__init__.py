"""The engine thread: slots, restores and steps."""
