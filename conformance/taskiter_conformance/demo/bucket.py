"""The documents that the demo indexes, and what becomes of them between its two runs."""

from __future__ import annotations

from pathlib import Path

TENANTS = ("acme", "globex", "initech", "umbrella")
CHUNKS, WORDS = 5, 20


class Bucket:
    """The first tenant has half of the documents. Of a hundred or more, one in the middle is no text."""

    def __init__(self, folder: Path, count: int) -> None:
        self.folder = folder
        self.broken = [count // 2] if count >= 100 else []
        self.chunks = {number: CHUNKS for number in range(count) if number not in self.broken}
        """By the number of each sound document that it has."""
        for tenant in TENANTS:
            (folder / tenant).mkdir(parents=True)
        for number in self.chunks:
            self._write(number)
        for number in self.broken:
            self._path(number).write_bytes(b"\xff\xfe")

    def change(self) -> tuple[int, int]:
        """Make one in fifty longer and remove one in two hundred. Return how many that is of each."""
        edited, removed = list(self.chunks)[::50], list(self.chunks)[1:-1:200]
        for number in edited:
            self.chunks[number] += 1
            self._write(number)
        for number in removed:
            del self.chunks[number]
            self._path(number).unlink()
        return len(edited), len(removed)

    def expected_index(self) -> dict[str, list[list[int]]]:
        """Return the vectors that each entry should have, by its name."""
        return {f"{self._path(at).parent.name}-{at:07}": [[WORDS]] * count for at, count in self.chunks.items()}

    def _path(self, number: int) -> Path:
        return self.folder / TENANTS[number % 2 and 1 + number // 2 % 3] / f"{number:07}.txt"

    def _write(self, number: int) -> None:
        self._path(number).write_text("\n\n".join([" ".join([f"word{number}"] * WORDS)] * self.chunks[number]))
