"""The gRPC front: the inference service for clients, and the operator's calls."""
