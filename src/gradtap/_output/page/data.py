"""What all parts of the page's data share."""

from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

from gradtap._records import Site
from gradtap._words import plain

Data = dict[str, Any]
Item = TypeVar("Item", bound=Hashable)


class SideData(NamedTuple):
    """One trace or run, ready for the page."""

    data: Data
    evidence: list[Data | None]  # for each finding, the selection that shows it
    failure: str = ""  # why its headline can't be good news, whatever the findings


class Numbering(Generic[Item]):
    """Numbers each distinct text or source line, so that the page holds it once."""

    def __init__(self) -> None:
        self.places: dict[Item, int] = {}

    def __call__(self, item: Item) -> int:
        return self.places.setdefault(item, len(self.places))


def short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.7g}")


def site_data(site: Site | None) -> Data | None:
    if site is None:
        return None
    return {"label": plain(site.label), "source": plain(site.source)}
