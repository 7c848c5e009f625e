"""Advances many episodes together: each plays on its own thread, and their model calls become one batch."""

import threading
import time
from collections.abc import Callable, Sequence

from tpu_grpo.episodes.session import EpisodeFailed, Outcome, Player, Session
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.system import terminal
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
        self.close_error: str | None = None  # it does not change the outcome
        self._changed = changed
        self._answer: Sample | None = None

    @property
    def over(self) -> bool:
        """Whether the episode has finished or failed."""
        return self.outcome is not None or self.error is not None

    def play(self, player: Player) -> None:
        """The episode's thread: plays to the end, records the outcome or the error, and only then cleans up."""
        outcome = error = None
        try:
            outcome = player.play(self.session)
        except (EpisodeFailed, InputError) as failure:
            error = str(failure)
        except BaseException as failure:  # The user's code, on a thread where nothing else would report it.
            error = f"it raised {describe_exception(failure)}"
        with self._changed:
            if not self.over:
                self.outcome, self.error = outcome, error
            self._changed.notify_all()
        self.close()

    def close(self) -> None:
        """Runs the session's clean-ups, and notes what they raise."""
        try:
            self.session.end()
        except BaseException as failure:  # The user's code again.
            with self._changed:
                self.close_error = f"it raised {describe_exception(failure)}"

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

    A round is sampled when every live episode is waiting, so that its batch never depends on timing. No round
    waits for a clean-up, but the return does, for up to `timeout`: the next episodes may need what it releases.
    """
    changed = threading.Condition()
    episodes = [LiveEpisode(task, prompts, limits, changed) for task in tasks]
    players = {episode: threading.Thread(target=episode.play, args=(player,), daemon=True) for episode in episodes}
    closers: dict[LiveEpisode, threading.Thread] = {}  # of abandoned episodes, whose own threads may hang

    def abandon(stuck: Sequence[LiveEpisode], reason: str) -> None:
        for episode in stuck:
            episode.error = reason
            del players[episode]
            closers[episode] = threading.Thread(target=episode.close, daemon=True)
            closers[episode].start()
        changed.notify_all()

    def busy() -> list[LiveEpisode]:
        return [episode for episode in episodes if not episode.over and episode.call is None]

    patience = _CLEANUP_SECONDS  # a run that is stopping does not wait long
    try:
        for thread in players.values():
            thread.start()
        turn = 0
        while True:
            with changed:
                changed.wait_for(lambda: not busy(), min(timeout, threading.TIMEOUT_MAX))
                abandon(busy(), f"it took longer than episode.timeout ({timeout:g} s)")
                calls = {i: episode.call for i, episode in enumerate(episodes) if episode.call and not episode.over}
            if not calls:
                patience = timeout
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
        faults = _await_closing(players, patience) + _await_closing(closers, _CLEANUP_SECONDS)
        if faults:
            terminal.warn(
                f"close() failed in {len(faults)} of {len(episodes)} episodes. That changes no reward, but what they "
                f"held may not be released. The first was of {faults[0]}"
            )


def _await_closing(threads: dict[LiveEpisode, threading.Thread], seconds: float) -> list[str]:
    """Waits for the threads that close these episodes. Returns what went wrong, one text an episode."""
    deadline, faults = time.monotonic() + min(seconds, threading.TIMEOUT_MAX), []
    for episode, thread in threads.items():
        thread.join(max(deadline - time.monotonic(), 0))
        fault = f"it took longer than {seconds:g} s" if thread.is_alive() else episode.close_error
        if fault:
            faults.append(f"task {episode.session.task.id!r}: {fault}")
    return faults
