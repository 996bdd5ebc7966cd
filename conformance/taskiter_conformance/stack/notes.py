"""Reading the notes that a stack's components keep for it."""

from __future__ import annotations

import json
import threading
from pathlib import Path
from typing import Any


class Notes:
    """A file that another process extends, one JSON value a line. Any thread may read it."""

    def __init__(self, path: Path) -> None:
        path.touch()
        self._path = path
        self._offset = 0
        self._values: list[Any] = []
        self._lock = threading.Lock()

    def read(self) -> list[Any]:
        with self._lock, self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # Its rest may come at any moment, and would pass for the next line.
                    break
                self._values.append(json.loads(line))
                self._offset += len(line)
            return list(self._values)
