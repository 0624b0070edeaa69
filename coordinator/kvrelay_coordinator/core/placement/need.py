"""The old name of a Demand."""

from typing import Any

Need = Any
