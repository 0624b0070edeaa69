"""What the events of an attempt mean, and what follows a failure."""
