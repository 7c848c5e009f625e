"""Streams of groups: each takes tasks at any time, and hands back a task's group when all its episodes have ended."""

import abc
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tpu_grpo.episodes.driver import Driver
from tpu_grpo.episodes.live import Call, LiveEpisode
from tpu_grpo.records import Episode, Group
from tpu_grpo.rollout.requests import Request, Sample
from tpu_grpo.rollout.stream import Stream
from tpu_grpo.system import hosts
from tpu_grpo.tasks.stream import ReadyTask


class GroupStream(abc.ABC):
    """Groups are numbered from 0 as their tasks are added, and so are episodes. Every host makes the same calls."""

    def __init__(self, samples: Stream, size: int) -> None:
        self.usage = samples.usage
        self.pending: dict[int, ReadyTask] = {}
        """The tasks whose groups are unfinished, by number."""
        self._samples, self._size, self._numbers = samples, size, itertools.count()
        self._ended: dict[int, Episode] = {}  # of unfinished groups

    def add(self, tasks: Sequence[ReadyTask]) -> None:
        """Queues a group of each task."""
        groups = {next(self._numbers): task for task in tasks}
        self.pending |= groups
        self._add({episode: groups[episode // self._size] for episode in self._episodes(groups)})

    def advance(self) -> dict[int, Group]:
        """Works for a short while, and returns the groups that finished meanwhile, which may be none."""
        ended, groups = self._advance(), {}
        self._ended |= ended
        for number in sorted({episode // self._size for episode in ended}):
            members = self._episodes([number])
            if all(member in self._ended for member in members):
                groups[number] = Group(self.pending.pop(number).task, tuple(map(self._ended.pop, members)))
        return groups

    def drain(self) -> list[Group]:
        """Finishes the pending groups, and returns them in order."""
        groups: dict[int, Group] = {}
        while self.pending:
            groups |= self.advance()
        return [groups[number] for number in sorted(groups)]

    def cancel_from(self, first: int) -> None:
        """Drops the pending groups whose number is `first` or more."""
        dropped = [number for number in self.pending if number >= first]
        for number in dropped:
            del self.pending[number]
        self._cancel(set(self._episodes(dropped)))

    def _episodes(self, groups: Iterable[int]) -> list[int]:
        return [group * self._size + member for group in groups for member in range(self._size)]

    @abc.abstractmethod
    def _add(self, episodes: Mapping[int, ReadyTask]) -> None: ...

    @abc.abstractmethod
    def _advance(self) -> dict[int, Episode]: ...

    @abc.abstractmethod
    def _cancel(self, episodes: Collection[int]) -> None: ...


class CompletedGroups(GroupStream):
    """Each episode is one sample."""

    def __init__(
        self,
        samples: Stream,
        size: int,
        to_request: Callable[[int, ReadyTask], Request],
        to_episode: Callable[[ReadyTask, Sample], Episode],
    ) -> None:
        super().__init__(samples, size)
        self._to_request, self._to_episode = to_request, to_episode

    def _add(self, episodes: Mapping[int, ReadyTask]) -> None:
        self._samples.add({number: self._to_request(number, task) for number, task in episodes.items()})

    def _advance(self) -> dict[int, Episode]:
        samples = self._samples.advance().items()
        return {number: self._to_episode(self.pending[number // self._size], sample) for number, sample in samples}

    def _cancel(self, episodes: Collection[int]) -> None:
        self._samples.cancel(episodes)


class PlayedGroups(GroupStream):
    """A player drives each episode. Its code need not be deterministic, so one host plays while all sample."""

    def __init__(
        self,
        samples: Stream,
        size: int,
        to_request: Callable[[Call], Request],
        to_episode: Callable[[LiveEpisode], Episode],
        driver: Driver,
    ) -> None:
        super().__init__(samples, size)
        self._to_request, self._to_episode, self._driver = to_request, to_episode, driver
        self._callers: dict[int, int] = {}  # the episode behind each pending request
        self._request_numbers = itertools.count()

    def _add(self, episodes: Mapping[int, ReadyTask]) -> None:
        self._driver.add({number: ready.task for number, ready in episodes.items()})

    def _advance(self) -> dict[int, Episode]:
        ended: dict[int, Episode] = {}
        if not (self._driver.lockstep and self._samples.pending):
            calls, ended = hosts.on_leader(self._poll)
            self._drop_requests(ended)  # an agent may exit with a call still open
            numbered = {next(self._request_numbers): call for call in calls}
            self._callers |= {number: call.episode for number, call in numbered.items()}
            self._samples.add({number: self._to_request(call) for number, call in numbered.items()})
        samples = self._samples.advance()
        self._driver.deliver({self._callers.pop(number): sample for number, sample in samples.items()})
        return ended

    def _poll(self) -> tuple[list[Call], dict[int, Episode]]:
        news = self._driver.poll(wait=not self._samples.pending)
        return news.calls, {live.number: self._to_episode(live) for live in news.ended}

    def _cancel(self, episodes: Collection[int]) -> None:
        self._driver.cancel(episodes)
        self._drop_requests(episodes)

    def _drop_requests(self, episodes: Collection[int]) -> None:
        dropped = [number for number, episode in self._callers.items() if episode in episodes]
        for number in dropped:
            del self._callers[number]
        self._samples.cancel(dropped)
