"""A job's inputs and which of them are done, on disk so that memory does not grow with them."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tilewire.batch.inputs import Input
from tilewire.errors import quoted

_SCHEMA = """
PRAGMA temp_store = FILE;
PRAGMA journal_mode = OFF;
CREATE TABLE inputs (id TEXT NOT NULL UNIQUE, fields TEXT NOT NULL, uses INTEGER NOT NULL);
CREATE TABLE done (id TEXT PRIMARY KEY, line INTEGER NOT NULL) WITHOUT ROWID;
"""


class WorkList:
    """Built anew by each run. The output file is the only record that lasts."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder  # where relative paths start
        self.size = 0
        # With no name, SQLite makes a temporary file that not even kill -9 leaves behind.
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)

    def add(self, one: Input) -> None:
        """The second input to have the id `x` becomes `x#2`, and so on."""
        first_id = unique_id = one.id.encode(errors="backslashreplace").decode()
        while not self._insert(unique_id, one):
            self._database.execute("UPDATE inputs SET uses = uses + 1 WHERE id = ?", [first_id])
            found = self._database.execute("SELECT uses FROM inputs WHERE id = ?", [first_id])
            unique_id = f"{first_id}#{found.fetchone()[0]}"
            if one.named:
                message = f"an earlier row has the id {quoted(first_id)}; give each row its own"
                one = replace(one, problem=("INVALID_ROW", message))
        self.size += 1

    def find(self, input_id: str) -> Input | None:
        query = "SELECT id, fields FROM inputs WHERE id = ?"
        row = self._database.execute(query, [input_id]).fetchone()
        return _input(*row) if row else None

    def mark_done(self, input_id: str, line: int) -> bool:
        """Records the output's line for it. False if it already had one."""
        query = "INSERT OR IGNORE INTO done VALUES (?, ?)"
        return self._database.execute(query, [input_id, line]).rowcount == 1

    def forget_done(self) -> None:
        self._database.execute("DELETE FROM done")

    def done_lines(self) -> Iterator[int]:
        return (line for (line,) in self._database.execute("SELECT line FROM done ORDER BY line"))

    def pending(self) -> Iterator[Input]:
        query = "SELECT id, fields FROM inputs WHERE id NOT IN (SELECT id FROM done) ORDER BY rowid"
        return (_input(*row) for row in self._database.execute(query))

    def _insert(self, input_id: str, one: Input) -> bool:
        query = "INSERT OR IGNORE INTO inputs VALUES (?, ?, 1)"
        fields = json.dumps([one.prompt, one.images, one.problem])
        return self._database.execute(query, [input_id, fields]).rowcount == 1


def _input(input_id: str, fields: str) -> Input:
    prompt, images, problem = json.loads(fields)
    return Input(input_id, prompt, tuple(images), problem=problem and tuple(problem))
