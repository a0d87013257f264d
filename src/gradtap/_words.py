"""Numbers and names as people read them."""

import math
import re

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Users' text with control characters spelled out, so that a terminal doesn't act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def number(value: float) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else "inf" if value > 0 else "-inf"
    if value == 0 or 1e-3 <= abs(value) < 999.5:
        return f"{value:.3g}"
    if 999.5 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def percent(fraction: float) -> str:
    if 0 < fraction < 0.005:
        return "<1%"
    return ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def share(part: float, whole: float, unit: str = "entries") -> str:
    return f"{int(part):,} of {int(whole):,} {unit}" + (f" ({percent(part / whole)})" if whole else "")


def count(how_many: int, noun: str) -> str:
    return f"{how_many:,} {noun}" + ("" if how_many == 1 else "es" if noun.endswith("s") else "s")


def title(address: str) -> str:
    """The root's name is empty, which a table can't show."""
    return f"(model){address}" if not address or address[0] in "#/" else address


def relative(address: str, outer: str) -> str:
    """`.mlp.act` for `h.0.mlp.act` inside `h.0`."""
    return address[len(outer) :] if outer and address.startswith(f"{outer}.") else address
