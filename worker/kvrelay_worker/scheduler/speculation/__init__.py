"""Speculative decoding: drafts for a round of streams, and how long they should be."""
