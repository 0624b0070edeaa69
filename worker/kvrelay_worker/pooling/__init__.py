"""A worker that embeds or reranks. It has no slots of state and no cache: only calls, whose inputs share batches."""
