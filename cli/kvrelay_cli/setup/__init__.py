"""Sets a machine up as part of a cluster: its credentials, its settings and its service."""
