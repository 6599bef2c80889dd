"""Progress bars and tables."""

import shutil
import sys
from collections.abc import Sequence

_BAR_WIDTH = 24


class Progress:
    """A bar that is redrawn on a terminal. Elsewhere, a plain line at each quarter."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total = title, total
        self._done = self._shown = 0
        self._live = sys.stdout.isatty()

    def __enter__(self) -> "Progress":
        if self._live:
            self._draw()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            print()

    def advance(self) -> None:
        self._done += 1
        step = self._done * (100 if self._live else 4) // self._total
        if step > self._shown:
            self._shown = step
            self._draw()

    def _draw(self) -> None:
        filled = self._done * _BAR_WIDTH // self._total
        line = f"{self._title:<18}[{'#' * filled:<{_BAR_WIDTH}}] {self._done:,}/{self._total:,}"
        if self._live:
            print("\r" + line[: shutil.get_terminal_size().columns - 1], end="", flush=True)
        else:
            print(line, flush=True)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows as a Markdown table, which reads well in a terminal too."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(row: Sequence[str]) -> str:
        cells = [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]
        return f"| {' | '.join(cells)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
