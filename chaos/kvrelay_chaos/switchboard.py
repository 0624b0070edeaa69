"""Faults for one worker process, passed as files in a folder. The harness arms them and the worker takes them."""

import itertools
import json
from pathlib import Path
from typing import Any


class Switchboard:
    """One worker's faults: those that are armed to strike once, and conditions that are held."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._armed, self._landed, self._held = folder / "armed", folder / "landed", folder / "held"
        for part in (self._armed, self._landed, self._held):
            part.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count()

    def _write(self, path: Path, value: object) -> None:
        draft = self.folder / "draft"
        draft.write_text(json.dumps(value))
        draft.rename(path)

    def arm(self, fault: str, **details: Any) -> str:
        """The fault strikes once, at its next chance. Returns a ticket for `has_landed` and `disarm`."""
        ticket = f"{next(self._numbers):08d}.{fault}"
        self._write(self._armed / ticket, details)
        return ticket

    def has_landed(self, ticket: str) -> bool:
        return (self._landed / ticket).exists()

    def disarm(self, ticket: str) -> None:
        (self._armed / ticket).unlink(missing_ok=True)

    def take(self, *faults: str) -> tuple[str, dict[str, Any]] | None:
        """The oldest armed fault among these, which now counts as landed."""
        for path in sorted(self._armed.iterdir()):
            if (fault := path.suffix[1:]) in faults:
                try:
                    details = json.loads(path.read_text())
                    path.rename(self._landed / path.name)
                except FileNotFoundError:  # disarmed meanwhile
                    continue
                return fault, details
        return None

    def landed(self) -> list[str]:
        return [path.suffix[1:] for path in sorted(self._landed.iterdir())]

    def hold(self, condition: str, value: object) -> None:
        """A condition lasts until `release` or `heal`."""
        self._write(self._held / condition, value)

    def release(self, condition: str) -> None:
        (self._held / condition).unlink(missing_ok=True)

    def held(self, condition: str) -> Any:
        try:
            return json.loads((self._held / condition).read_text())
        except FileNotFoundError:
            return None

    def heal(self) -> None:
        for path in (*self._armed.iterdir(), *self._held.iterdir()):
            path.unlink(missing_ok=True)
