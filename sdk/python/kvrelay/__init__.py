"""The kvrelay SDK."""
