"""The chaos harness: workload, nemesis, history and checker."""
