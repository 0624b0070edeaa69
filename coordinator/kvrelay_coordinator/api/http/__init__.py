"""The HTTP front: what all its APIs share, and a folder for each API."""
