"""vLLM's schedulers, made to share a prompt's pages safely, and to keep a group on one replica. Host code."""

import contextlib
import functools
import os
from collections.abc import Sequence

import numpy as np
from tpu_inference.core.sched.dp_scheduler import DPScheduler, SchedulerCommand
from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager

from tpu_grpo.rollout.vllm.protocols import Scheduled, ScheduledRequest, notes_of
from tpu_grpo.system import signals

_MOST_HOMES = 65_536  # bounds the memory for a caller that samples on and on without a weight sync


def use_our_schedulers(vllm_config: VllmConfig) -> None:
    """Call it after vllm-tpu has chosen its own."""
    settings = vllm_config.scheduler_config
    if settings.scheduler_cls is DPScheduler:
        settings.scheduler_cls = ReplicaRouter
        settings._original_scheduler_cls = _in_a_child(_waiting_for_pages(settings._original_scheduler_cls))
    elif not issubclass(settings.get_scheduler_cls(), WaitsForPages):
        settings.scheduler_cls = _waiting_for_pages(settings.get_scheduler_cls())


class WaitsForPages:
    """Mixed into one replica's scheduler: a request does not start in a pass that writes a page of its prompt.

    vLLM offers a page to other requests as soon as it is scheduled, and the TPU's kernel may then read it before it is
    written. Here they wait for one pass, and then find it in the prefix cache.
    """

    running: list[ScheduledRequest]
    max_num_active_reqs: int
    hash_block_size: int
    kv_cache_manager: KVCacheManager

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self._pages_being_written: set[bytes] = set()  # by vLLM's hash of the tokens up to their end
        self._lanes_held = 0
        self._allocate_slots = self.kv_cache_manager.allocate_slots
        self.kv_cache_manager.allocate_slots = self._allocate_and_note

    def add_request(self, requests: ScheduledRequest | list[ScheduledRequest]) -> None:
        """Also takes a list, which is how `ReplicaRouter` sends them."""
        for request in requests if isinstance(requests, list) else [requests]:
            super().add_request(request)  # type: ignore[misc]

    def schedule(self, *arguments: object, **options: object) -> Scheduled:
        """Chooses the tokens of the next pass."""
        self._pages_being_written, self._lanes_held = set(), 0
        return super().schedule(*arguments, **options)  # type: ignore[misc]

    def _allocate_and_note(
        self, request: ScheduledRequest, tokens: int, num_new_computed_tokens: int = 0, **options: object
    ) -> object:
        pages = self._allocate_slots(request, tokens, num_new_computed_tokens, **options)
        if pages is not None:
            start, size = request.num_computed_tokens + num_new_computed_tokens, self.hash_block_size
            self._pages_being_written.update(request.block_hashes[start // size : (start + tokens) // size])
        return pages

    def _handle_blocked_waiting_request(self, request: ScheduledRequest) -> bool:
        """Whether the request may start in this pass. One that waits keeps its lane, so later ones cannot take it."""
        if len(self.running) + self._lanes_held >= self.max_num_active_reqs:
            return False
        # vLLM always computes a prompt's last token, so the page that holds it is not shared.
        shareable = request.block_hashes[: (request.num_tokens - 1) // self.hash_block_size]
        if not self._pages_being_written.isdisjoint(shareable):
            self._lanes_held += 1
            return False
        return super()._handle_blocked_waiting_request(request)  # type: ignore[misc]


class EndsWithParent:
    """Mixed into a scheduler that has a process of its own, which must not outlive the process `parent`.

    It is forked after the TPU was opened, so it would keep the chips from the next run. It cannot wait for the end of
    its pipe, since it holds both ends itself.
    """

    parent: int

    def __init__(self, *arguments: object, **options: object) -> None:
        self._for_life = contextlib.ExitStack()
        self._for_life.enter_context(signals.ending_with(self.parent))
        super().__init__(*arguments, **options)


class ReplicaRouter(DPScheduler):
    """vllm-tpu's scheduler for several replicas, each of which has a scheduler in a process of its own.

    A request goes where the last one of its group went whose prompt it repeats or continues, since the pages are
    there. Any other goes to the emptiest replica. All that came since the last pass go in one message a replica.
    """

    _pending_new_requests: list[ScheduledRequest]

    def __init__(self, *arguments: object, **options: object) -> None:
        super().__init__(*arguments, **options)
        self._batch_prefills = False
        self._lanes = self.vllm_config.scheduler_config.max_num_seqs
        self._homes: dict[int, int] = {}  # the replica of each prompt, by its digest
        places = self.vllm_config.model_config.max_model_len + 1
        self._weights = np.random.default_rng(0).integers(2**64, size=places, dtype=np.uint64)

    def add_request(self, request: ScheduledRequest) -> None:
        """Keeps the request until the next pass. vllm-tpu's abort and its counts already look in this list."""
        self._pending_new_requests.append(request)

    def schedule(self, *arguments: object, **options: object) -> Scheduled:
        """Hands the new requests to their replicas, and has each choose the tokens of the next pass."""
        requests, self._pending_new_requests = self._pending_new_requests, []
        if requests:
            shares = {replica: share for replica, share in enumerate(self._divide(requests)) if share}
            for replica, share in shares.items():
                self.assigned_dp_rank.update({request.request_id: replica for request in share})
                self._send_command(replica, SchedulerCommand.ADD_REQUEST, share)
            for replica in shares:
                self._get_result(replica, SchedulerCommand.ADD_REQUEST)
        return super().schedule(*arguments, **options)

    def reset_prefix_cache(self, *arguments: object, **options: object) -> bool:
        """Also forgets where each prompt went."""
        self._homes.clear()
        return super().reset_prefix_cache(*arguments, **options)

    def _divide(self, requests: Sequence[ScheduledRequest]) -> list[list[ScheduledRequest]]:
        """Each replica's share of the requests, in their order."""
        if len(self._homes) > _MOST_HOMES:
            self._homes.clear()
        loads = np.array(list(self._get_rank_inflight_reqs().values()))
        prompts, replicas = [], []
        for request in requests:
            digests = self._prefix_digests(request)
            known = next((digest for digest in reversed(digests) if digest in self._homes), None)
            replica = int(loads.argmin()) if known is None else self._homes[known]
            self._homes[digests[-1]] = replica
            loads[replica] += 1
            prompts.append(digests[-1])
            replicas.append(replica)
        # Reading a prompt again costs less than waiting for a lane while another replica has one free.
        for i in reversed(range(len(requests))):
            if loads[replicas[i]] > self._lanes > loads.min():
                loads[replicas[i]] -= 1
                self._homes[prompts[i]] = replicas[i] = int(loads.argmin())
                loads[replicas[i]] += 1
        placed = list(zip(requests, replicas, strict=True))
        return [[request for request, home in placed if home == replica] for replica in range(self.dp_size)]

    def _prefix_digests(self, request: ScheduledRequest) -> list[int]:
        """A hash of the group with each prefix of the prompt, shortest first. A collision would only cost time."""
        group = notes_of(request.sampling_params, request.request_id).group
        words = np.array([group, *request.prompt_token_ids], np.uint64) + np.uint64(1)
        return np.cumsum(words * self._weights[: len(words)])[1:].tolist()


def _in_a_child(scheduler: type) -> type:
    return type(scheduler.__name__, (EndsWithParent, scheduler), {"parent": os.getpid()})


@functools.cache
def _waiting_for_pages(scheduler: type) -> type:
    return type(scheduler.__name__, (WaitsForPages, scheduler), {})
