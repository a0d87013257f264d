"""The lifetime of samplers. One begins with a sampled step, and lasts until its forwards have had their backward."""

from collections.abc import Callable

from gradtap._calls import feeds
from gradtap._watch.sampler import Sampler

_MOST_WAITED = 8  # steps for which a sampler waits for a forward's backward
_MOST_SAMPLED = 32  # passes, after which a sampler makes way for one with an empty record


class Sampling:
    def __init__(self, new_sampler: Callable[[], Sampler]) -> None:
        self.sampler: Sampler | None = None
        self._new_sampler = new_sampler
        self._retired: list[Sampler] = []

    def start(self) -> None:
        if self.sampler is not None:
            self.sampler.capture.resume()
        else:
            self._drop_retired()
            self.sampler = self._new_sampler()

    def renew_if_full(self) -> None:
        sampler = self.sampler
        if sampler is not None and sampler.passes >= _MOST_SAMPLED and not sampler.waits_for_backward:
            self.stop()
            self.start()

    def release(self) -> None:
        """At a step, let the sampler go, unless a forward still waits for its backward."""
        sampler = self.sampler
        if sampler is None:
            return
        sampler.steps += 1
        if sampler.waits_for_backward and sampler.steps < _MOST_WAITED:
            sampler.capture.pause()
        else:
            self.stop()

    def lift_modes(self) -> list[Callable[[], None]]:
        """Take the samplers' modes off the stack, and give what puts them back."""
        self._drop_retired()
        if self.sampler is None or self.sampler.capture.is_paused or not self.sampler.capture.pause():
            return []
        return [self.sampler.capture.resume]

    def stop(self) -> None:
        if self.sampler is not None:
            self.sampler.close()
            self._retired.append(self.sampler)
            self.sampler = None
        self._drop_retired()

    def close(self) -> None:
        self.stop()
        while self._retired:
            feeds.Leftover(self._retired.pop().capture.mode)

    def _drop_retired(self) -> None:
        """One that was stopped inside a backward could not take its mode off the stack then."""
        self._retired = [sampler for sampler in self._retired if not sampler.capture.pause()]
