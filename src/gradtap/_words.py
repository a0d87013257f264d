"""Numbers and names as people read them."""

import math
import re
import sys

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SPELLED_OUT = {
    **{"→": "->", "×": "x", "·": ".", "…": "~", "σ": "std", "²": "^2", "√": "sqrt ", "π": "pi", "±": "+-"},
    **{"█": "#", "▌": " ", "─": "-", "│": "|", "⋮": ":"},
    **dict(zip("▁▂▃▄▅▆▇", "_.,-=+*", strict=True)),
}


def printable(text: str, stream: object = None) -> str:
    """`text` in the characters that a stream has, by default standard output. On Windows a pipe's are cp1252."""
    encoding = getattr(stream or sys.stdout, "encoding", None) or "utf-8"
    if text.isascii() or encoding.lower().startswith("utf"):
        return text
    lacking = {sign: words for sign, words in _SPELLED_OUT.items() if not sign.encode(encoding, "ignore")}
    return text.translate(str.maketrans(lacking)).encode(encoding, "backslashreplace").decode(encoding)


def plain(text: str) -> str:
    """Users' text with control characters spelled out, so that a terminal doesn't act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float) -> str:
    """About three significant digits: 0.0123, 1,234 or 1.2e-7."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return str(float(value))
    if value == 0 or 1e-3 <= abs(value) < 999.5:
        return f"{value:.3g}"
    if 999.5 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def size(nbytes: int) -> str:
    """In the binary units of PyTorch's own messages: 512 B, 1.5 MiB."""
    if nbytes < 1024:
        return f"{nbytes} B"
    power = min((nbytes.bit_length() - 1) // 10, 4)
    return f"{number(nbytes / 1024**power)} {' KMGT'[power]}iB"


def percent(fraction: float) -> str:
    if 0 < fraction < 0.005:
        return "<1%"
    if 0.995 <= fraction < 1:
        return ">99%"
    return f"{fraction:.0%}"


def share(part: float, whole: float, unit: str = "entries") -> str:
    text = f"{int(part):,} of {int(whole):,} {unit}"
    if whole:
        text += f" ({percent(part / whole)})"
    return text


def count(how_many: int, noun: str) -> str:
    if how_many != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{how_many:,} {noun}"


def title(address: str) -> str:
    """The root's name is empty, which a table can't show."""
    if not address or address.startswith(("#", "/")):
        return f"(model){address}"
    return address


def relative(address: str, outer: str) -> str:
    """`.mlp.act` for `h.0.mlp.act` inside `h.0`."""
    if outer and address.startswith(f"{outer}."):
        return address.removeprefix(outer)
    return address


def shortened(name: str, width: int) -> str:
    """A dotted name without some of its first parts. Numbers stay, since they are what tells layers apart."""
    parts = name.split(".")
    containers = [at for at in range(len(parts) - 1) if parts[at + 1].isdecimal()]  # as `layers` in `layers.7`
    for at in [*containers, *range(len(parts) - 1)]:
        if len(name) <= width:
            break
        if not parts[at].lstrip("…").isdecimal():
            parts[at] = ""
            name = re.sub(r"\.?…(\.…)*\.?", "…", ".".join(part or "…" for part in parts))
    return name


def without_shared_start(names: list[str], too_long: list[str]) -> list[str]:
    """Leave out the parts that all the long names begin with, up to the first number."""
    start = ""
    for parts in zip(*(name.split(".")[:-1] for name in too_long), strict=False):
        if len(set(parts)) > 1 or parts[0].isdecimal():
            break
        start += f"{parts[0]}."
    return [f"…{name.removeprefix(start)}" if start and name.startswith(start) else name for name in names]
