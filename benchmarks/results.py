"""A benchmark's results, given out one by one, so that a later failure loses none."""

import json
from pathlib import Path
from typing import Any


class Results:
    """Prints each result as a line of JSON, and keeps all of them so far in `file`, if there is one."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._found: dict[str, Any] = {}

    def add(self, name: str, value: object) -> None:
        """A later value of the same name replaces this one in the file."""
        print(json.dumps({name: value}), flush=True)
        self.keep({name: value})

    def keep(self, found: dict[str, Any]) -> None:
        """For results that another process has printed."""
        self._found |= found
        if self._file:
            self._file.write_text(json.dumps(self._found, indent=2) + "\n")
