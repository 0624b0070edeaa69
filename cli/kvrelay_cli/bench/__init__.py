"""Benchmarks: loads for any OpenAI-compatible server, and measurements of kvrelay against bare llama.cpp."""
