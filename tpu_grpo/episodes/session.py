"""One episode's way to the model. Environments and outside agents both play through it."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tpu_grpo.episodes.transcript import Limits, Transcript, Turn
from tpu_grpo.records import Message, StopReason, Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.tasks.prompts import PromptBuilder


class EpisodeFailed(Exception):
    """The episode gets no reward. The message says why."""


@dataclass(frozen=True)
class Reply:
    """With no `tokens` and the stop reason `length`, the prompt did not fit, and the episode's budget is spent."""

    text: str
    stop_reason: StopReason
    prompt: Sequence[int] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class Outcome:
    """What a player reports of an episode that ran to its end."""

    reward: float | None = None  # added to the reward functions' total
    result: str | None = None  # what the reward functions get as the completion; by default the last reply
    counts: Mapping[str, int] = field(default_factory=dict)  # logged, summed over the step


class Player(Protocol):
    """What plays episodes: an environment or an outside agent."""

    def play(self, session: "Session") -> Outcome:
        """Runs one episode, on a thread of its own. An exception leaves the episode unscored."""

    def close(self) -> None:
        """Ends whatever the player has started."""


class Session:
    """`sample(prompt, max_tokens)` blocks until the driver has sampled, and raises EpisodeFailed if it never will."""

    def __init__(
        self, task: Task, prompts: PromptBuilder, limits: Limits, sample: Callable[[list[int], int], Sample]
    ) -> None:
        self.task, self.prompts, self.transcript = task, prompts, Transcript(limits)
        self.messages: list[Message] = []
        """The conversation up to the last reply."""
        self._sample = sample
        self._one_call = threading.Lock()  # a call's limit depends on what the calls before it used
        self._cleanups: list[Callable[[], Any]] | None = []
        self._cleanup_lock = threading.Lock()

    def answer(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Replies to a whole conversation. Where its text continues an earlier call's, so do its ids."""
        with self._one_call:
            text = self.prompts.render(messages, tools)
            parent = self.transcript.continued_by(text)
            return self._turn(parent, text[len(parent.text) if parent else 0 :], messages, max_tokens, stop)

    def follow(self, observation: Message) -> Reply:
        """Replies to one more message. The ids grow even where the template would rewrite earlier turns."""
        with self._one_call:
            last = self.transcript.turns[-1]
            ending = self.prompts.decode(last.sample.tokens[-1:].tolist()) if last.sample.has_stop_token else ""
            glue = self.prompts.after_reply(self.messages[:-1], observation).removeprefix(ending)
            return self._turn(last, glue, [*self.messages, observation], None, ())

    def on_end(self, cleanup: Callable[[], Any]) -> None:
        """Calls it once when the episode ends, also while the player hangs, and at once if it has ended."""
        with self._cleanup_lock:
            if self._cleanups is not None:
                self._cleanups.append(cleanup)
                return
        cleanup()

    def end(self) -> None:
        """Runs the clean-ups that `on_end` collected, the last first."""
        with self._cleanup_lock:
            cleanups, self._cleanups = self._cleanups or [], None
        for cleanup in reversed(cleanups):
            cleanup()

    def _turn(
        self, parent: Turn | None, added: str, messages: Sequence[Message], max_tokens: int | None, stop: Sequence[str]
    ) -> Reply:
        prompt = (parent.ids if parent else []) + self.prompts.encode_text(added)
        if not prompt:
            raise EpisodeFailed("the prompt has no tokens")
        room = self.transcript.room(prompt)
        if room < 1 or self.transcript.exhausted:
            self.transcript.exhausted = True
            return Reply("", "length", prompt)
        sample, text = self._cut(self._sample(prompt, min(room, max_tokens or room)), stop)
        whole = (parent.text if parent else "") + added + self.prompts.decode(sample.tokens.tolist())
        self.transcript.add(Turn(parent, prompt, sample, whole))
        self.messages = [*messages, {"role": "assistant", "content": text}]
        return Reply(text, sample.stop_reason, prompt, sample.tokens.tolist(), sample.logprobs.tolist())

    def _cut(self, sample: Sample, stop: Sequence[str]) -> tuple[Sample, str]:
        """Ends the sample at the token that completes a stop string, as if sampling had stopped there."""
        ids = sample.text_tokens
        text = self.prompts.decode(ids)
        if not any(mark and mark in text for mark in stop):
            return sample, text
        for length in range(1, len(ids) + 1):
            text = self.prompts.decode(ids[:length])
            found = [text.index(mark) for mark in stop if mark and mark in text]
            if found:
                break
        return Sample(sample.tokens[:length], sample.logprobs[:length], "stop"), text[: min(found)]
