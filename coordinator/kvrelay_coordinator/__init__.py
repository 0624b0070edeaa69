"""The coordinator: it queues, plans, checks and recovers requests, and carries no state bytes."""
