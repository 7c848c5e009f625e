"""Advances many episodes together: each plays on its own thread, and their model calls become one batch."""

import threading
import time
from collections.abc import Callable, Sequence

from tpu_grpo.episodes.session import EpisodeFailed, Outcome, Player, Session
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.system.user_code import describe_exception
from tpu_grpo.tasks.prompts import PromptBuilder

_CLEANUP_SECONDS = 5.0


class LiveEpisode:
    """One episode, as its thread and the driver both see it. `changed` guards every field."""

    def __init__(self, task: Task, prompts: PromptBuilder, limits: Limits, changed: threading.Condition) -> None:
        self.session = Session(task, prompts, limits, self._sample)
        self.call: tuple[list[int], int] | None = None  # the prompt and the limit that await a sample
        self.outcome: Outcome | None = None
        self.error: str | None = None
        self._changed = changed
        self._answer: Sample | None = None

    @property
    def over(self) -> bool:
        """Whether the episode has finished or failed."""
        return self.outcome is not None or self.error is not None

    def play(self, player: Player) -> None:
        """The episode's thread: plays to the end, and records the outcome or the error."""
        outcome = error = None
        try:
            try:
                outcome = player.play(self.session)
            finally:
                self.session.end()
        except (EpisodeFailed, InputError) as failure:
            outcome, error = None, str(failure)
        except BaseException as failure:  # The user's code, on a thread where nothing else would report it.
            outcome, error = None, f"it raised {describe_exception(failure)}"
        with self._changed:
            if not self.over:
                self.outcome, self.error = outcome, error
            self._changed.notify_all()

    def deliver(self, sample: Sample) -> None:
        """Answers the waiting call."""
        self.call, self._answer = None, sample

    def _sample(self, prompt: list[int], max_tokens: int) -> Sample:
        with self._changed:
            self.call, self._answer = (prompt, max_tokens), None
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._answer or self.over)
            if self._answer is None or self.over:
                raise EpisodeFailed("the episode is over")
            return self._answer


type SampleTurn = Callable[[dict[int, tuple[list[int], int]], int], list[Sample]]
"""(the prompt and limit of each waiting episode by index, the round's number) -> their samples"""


def play_all(
    player: Player, tasks: Sequence[Task], prompts: PromptBuilder, limits: Limits, timeout: float, sample: SampleTurn
) -> list[LiveEpisode]:
    """Plays one episode of each task to its end. `timeout` is for each stretch between two model calls.

    A round is sampled when every live episode is waiting, so that its batch never depends on timing.
    """
    changed = threading.Condition()
    episodes = [LiveEpisode(task, prompts, limits, changed) for task in tasks]
    closers: list[threading.Thread] = []

    def abandon(stuck: Sequence[LiveEpisode], reason: str) -> None:
        for episode in stuck:
            episode.error = reason
            closers.append(threading.Thread(target=episode.session.end, daemon=True))
            closers[-1].start()
        changed.notify_all()

    def busy() -> list[LiveEpisode]:
        return [episode for episode in episodes if not episode.over and episode.call is None]

    try:
        for episode in episodes:
            threading.Thread(target=episode.play, args=(player,), daemon=True).start()
        turn = 0
        while True:
            with changed:
                changed.wait_for(lambda: not busy(), min(timeout, threading.TIMEOUT_MAX))
                abandon(busy(), f"it took longer than episode.timeout ({timeout:g} s)")
                calls = {i: episode.call for i, episode in enumerate(episodes) if episode.call and not episode.over}
            if not calls:
                return episodes
            samples = sample(calls, turn)
            with changed:
                for i, found in zip(calls, samples, strict=True):
                    episodes[i].deliver(found)
                changed.notify_all()
            turn += 1
    finally:
        with changed:
            abandon([episode for episode in episodes if not episode.over], "the run stopped")
        deadline = time.monotonic() + _CLEANUP_SECONDS
        for closer in closers:
            closer.join(max(deadline - time.monotonic(), 0))
