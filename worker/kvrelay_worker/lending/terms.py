"""What a worker and a lender agree on before any of llama.cpp's commands pass. Each message is a line of JSON."""

from typing import Literal, NamedTuple

# Of these messages, and of the command that we add to llama.cpp's.
VERSION = 1
PULSE_S = 0.25

State = Literal["unreachable", "taken", "refused"]


class LentDevice(NamedTuple):
    """A device as its lender knows it."""

    name: str
    is_cpu: bool = False
    # Its memory is the lender's RAM.
    shares_ram: bool = False


class LoanError(Exception):
    """A loan was not given, or has ended. The detail is for the operator, and follows the lender's address."""

    def __init__(self, state: State, detail: str) -> None:
        super().__init__(state, detail)
        self.state, self.detail = state, detail
