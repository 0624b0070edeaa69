"""What a named key may do: its rules for one request, its limits over many, and what it sees of the cluster."""
