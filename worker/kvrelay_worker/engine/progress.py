"""How far llama.cpp has come in reading a model's tensors. A process loads one model, so there is one figure."""

from typing import Any

import llama_cpp

_fraction = 0.0


def _note(fraction: float, _: Any) -> bool:
    global _fraction
    # A draft model loads after the model, and starts from zero again.
    _fraction = max(_fraction, fraction)
    return True


CALLBACK = llama_cpp.llama_progress_callback(_note)


def fraction() -> float:
    """From 0 to 1. Any thread may ask."""
    return _fraction
