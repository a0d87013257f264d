"""Lines of styled text, for a terminal, a pipe or a string. Users' text is never read as markup."""

import shutil
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from gradtap._records import Site
from gradtap._words import plain

Part = str | tuple[str, str]
_ASCII = str.maketrans(
    {"→": "->", "×": "x", "█": "#", "▌": "", "·": ".", "…": "~", "σ": "std", "²": "^2", "√": "sqrt", "─": "-", "│": "|"}
    | dict(zip("▁▂▃▄▅▆▇", "_.,-=+*", strict=True))
)


def default_width() -> int:
    return max(60, min(120, shutil.get_terminal_size((80, 24)).columns))


def fit(text: str, width: int, *, keep_end: bool = False) -> str:
    """`text`, cut or padded to exactly `width` cells."""
    text = plain(text)
    if cell_len(text) > width:
        text = text[-width:] if keep_end else text[:width]
        while text and cell_len(text) > width - 1:
            text = text[1:] if keep_end else text[:-1]
        text = f"…{text}" if keep_end else f"{text}…"
    return text + " " * (width - cell_len(text))


class Lines:
    def __init__(self, width: int | None = None) -> None:
        self.width = width or default_width()
        self._lines: list[Text] = []
        self._console: Console | None = None

    def add(self, *parts: Part) -> None:
        """One line, as it is."""
        line = Text.assemble(*(plain(p) if isinstance(p, str) else (plain(p[0]), p[1]) for p in parts))
        line.rstrip()
        self._lines.append(line)

    def wrap(self, *parts: Part, indent: int = 0, hang: int = 0) -> None:
        """A paragraph; lines after the first are indented by `hang` more."""
        self.add(*parts)
        text = self._lines.pop()
        pieces = [text]
        if text.cell_len > self.width - indent:
            self._console = self._console or Console(width=self.width)
            pieces = list(text.wrap(self._console, max(20, self.width - indent - hang)))
        for position, piece in enumerate(pieces):
            piece.rstrip()
            self._lines.append(Text(" " * (indent + hang * bool(position))) + piece)

    def source(self, site: Site, *, indent: int, label: str = "") -> None:
        head = f"{label}{site.label}  "
        room = max(10, self.width - indent - cell_len(head))
        self.add(" " * indent, (head, "cyan"), (fit(site.source, room), "dim"))

    def blank(self) -> None:
        if self._lines and self._lines[-1].plain:
            self._lines.append(Text())

    def __str__(self) -> str:
        return "\n".join(line.plain for line in self._lines).rstrip()

    def __rich__(self) -> Text:
        text = Text("\n").join(self._lines)
        text.rstrip()
        return text

    def write(self, file: IO[str]) -> None:
        """Print, in colour only if `file` is a terminal and NO_COLOR is not set."""
        console = Console(file=file, width=self.width, highlight=False, soft_wrap=True, force_jupyter=False)
        encoding = getattr(file, "encoding", None) or "utf-8"
        if not encoding.lower().startswith("utf"):
            file.write(str(self).translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding) + "\n")
        elif console.is_terminal and not console.no_color:
            console.print(self)
        else:
            file.write(f"{self}\n")
        file.flush()


class Shown(str):
    """Text that shows itself without quotes at a prompt."""

    def __repr__(self) -> str:
        return str(self)
