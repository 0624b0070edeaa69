"""Turns a prompt into tokens, and says what its answer may look like."""

from kvrelay_worker.prompts.prompter import Prompter

__all__ = ["Prompter"]
