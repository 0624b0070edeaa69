"""What a worker serves: its gRPC services, the calls that hold a slot, and its metrics port."""
