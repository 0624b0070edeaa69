"""The coordinator's decisions. Events and the time come in as arguments, and actions go out as values."""
