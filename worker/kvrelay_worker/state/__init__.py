"""State outside the engine: sections, and the caches that hold them."""
