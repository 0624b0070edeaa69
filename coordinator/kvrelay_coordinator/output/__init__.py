"""Turns an answer's tokens into text, reasoning and tool calls. No I/O, no clock and no randomness."""

from kvrelay_coordinator.output.transcript import Transcript

__all__ = ["Transcript"]
