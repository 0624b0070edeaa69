"""A request's life, with its I/O: admitted, prepared, placed, and driven to its end."""
