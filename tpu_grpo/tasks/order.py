"""The order in which training meets tasks: each source's epochs, and whose turn it is.

A source's place is the tasks that its present epoch has drawn, known by their content. So a run goes on exactly where
it stopped, and after rows were added or removed it goes on with those that it has not met yet.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tpu_grpo.records import Task
from tpu_grpo.tasks.digests import DIGITS, digest_of


@dataclass(frozen=True)
class Place:
    """Where one source stands. A checkpoint holds it."""

    origin: str
    """See `Data.origin`."""
    epoch: int = 0
    drawn: str = ""
    """The digests of the tasks that this epoch has drawn, one after another."""
    credit: float = 0.0
    """See `take_turn`."""


class Epochs:
    """One source's tasks, epoch after epoch, each in an order fixed by the seed. They are counted from the start."""

    def __init__(self, tasks: Sequence[Task], seed: int, shuffle: bool, epoch: int = 0, drawn: str = "") -> None:
        self.tasks, self._seed, self._shuffle = tasks, seed, shuffle
        self.epoch, self.drawn = epoch, drawn
        """As in a `Place`, up to the last `use_up`."""
        self._first_epoch, self._used = epoch, 0
        self._latest = -1, np.arange(0)
        self._rest_of_first = self._not_yet_drawn()

    @property
    def done(self) -> float:
        """How many epochs are used up."""
        epoch, offset = self._locate(self._used)
        if epoch == self._first_epoch:
            offset += len(self.tasks) - len(self._rest_of_first)
        return epoch + offset / len(self.tasks)

    def task(self, number: int) -> Task:
        """The one that is drawn after `number` others."""
        epoch, offset = self._locate(number)
        order = self._rest_of_first if epoch == self._first_epoch else self._order(epoch)
        return self.tasks[order[offset]]

    def use_up(self, count: int) -> None:
        """Moves the place on, to after the first `count` draws."""
        digests: list[str] = []
        for number in range(self._used, count):
            epoch, _ = self._locate(number)
            if epoch != self.epoch:
                self.epoch, self.drawn, digests = epoch, "", []
            digests.append(_digest(self.task(number)))
        self.drawn += "".join(digests)
        self._used = count

    def _locate(self, number: int) -> tuple[int, int]:
        """The draw's epoch, and how many draws since the start came before it there."""
        if number < len(self._rest_of_first):
            return self._first_epoch, number
        later, offset = divmod(number - len(self._rest_of_first), len(self.tasks))
        return self._first_epoch + 1 + later, offset

    def _order(self, epoch: int) -> NDArray[np.int64]:
        if self._latest[0] != epoch:
            self._latest = epoch, _order(len(self.tasks), self._seed, epoch, self._shuffle)
        return self._latest[1]

    def _not_yet_drawn(self) -> NDArray[np.int64]:
        """The epoch's order without what it has drawn. Unless the tasks have changed, that is just its start."""
        order = self._order(self.epoch)
        unfound = collections.Counter(self.drawn[at : at + DIGITS] for at in range(0, len(self.drawn), DIGITS))
        remaining = unfound.total()
        found: list[int] = []
        for offset, index in enumerate(order):
            if len(found) == remaining:
                break
            digest = _digest(self.tasks[index])
            if unfound[digest]:
                unfound[digest] -= 1
                found.append(offset)
        return np.delete(order, found)


def place_after(count: int, tasks: Sequence[Task], seed: int, shuffle: bool, origin: str) -> Place:
    """Of a source that has drawn this many tasks since the run began."""
    epoch, offset = divmod(count, len(tasks))
    drawn = _order(len(tasks), seed, epoch, shuffle)[:offset]
    return Place(origin, epoch, "".join(_digest(tasks[index]) for index in drawn))


def take_turn(credits: Mapping[str, float], shares: Mapping[str, float]) -> tuple[str, dict[str, float]]:
    """Which source draws next, and the credits after that.

    Each draw credits every source with its share, and costs the source with the most credit 1. So no source is ever
    far from its share, and a new weight holds at once, with nothing to catch up on.
    """
    raised = {name: credit + shares[name] for name, credit in credits.items()}
    chosen = max((name for name in raised if shares[name]), key=raised.__getitem__)
    return chosen, raised | {chosen: raised[chosen] - 1}


def shares_of(weights: Mapping[str, float]) -> dict[str, float]:
    """The weights, scaled to a sum of 1."""
    scaled = {name: weight / max(weights.values()) for name, weight in weights.items()}  # or the sum could overflow
    return {name: weight / sum(scaled.values()) for name, weight in scaled.items()}


def earlier_names(origins: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
    """For each source that a run had before, its name then. Both arguments give each source's origin, by its name."""
    names = {name: name for name in origins if name in earlier}
    for name in origins:
        gone = [old for old, origin in earlier.items() if origin == origins[name] and old not in names.values()]
        if gone and name not in names:
            names[name] = gone[0]
    return names


def _order(count: int, seed: int, epoch: int, shuffle: bool) -> NDArray[np.int64]:
    # RandomState's stream is frozen across NumPy versions, so an upgrade cannot reorder a run.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(count) if shuffle else np.arange(count)


def _digest(task: Task) -> str:
    """Without its id, which moves with every removed row where tasks are numbered by position."""
    return digest_of((task.messages, task.columns))
