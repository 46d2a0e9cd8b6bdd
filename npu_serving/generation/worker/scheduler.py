"""Does continuous batching: it picks the next tokens to run, and each request's cache slot."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from npu_serving.core.tensors import Array
from npu_serving.generation.worker.jobs import Decoder, Event, GenerationJob, StepRow
from npu_serving.generation.worker.sampling import Sampler


@dataclass(eq=False)
class _CacheSlot:
    number: int
    tokens: list[int] = field(default_factory=list)
    """Those whose keys and values it holds, or will once the steps under way have ended."""
    adapter: int | None = None
    tenant: bytes = b""


@dataclass(eq=False)
class _Running:
    job: GenerationJob
    slot: _CacheSlot
    sampler: Sampler
    unread: list[int]
    """Empty while it waits for its logits."""
    reused: int
    made: int = 0


@dataclass
class DecodeStep:
    rows: list[StepRow]
    sampled_jobs: list[_Running | None]
    """None for a chunk that does not end its prompt."""


class TokenScheduler:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._free = [_CacheSlot(number) for number in range(decoder.slots)]
        """The longest unused first."""
        self._waiting: deque[GenerationJob] = deque()
        self._running: dict[int, _Running] = {}
        self._last_was_prefill = False

    def add(self, job: GenerationJob) -> None:
        self._waiting.append(job)

    def cancel(self, key: int) -> None:
        """Steps keep their order, so the slot can be used again while one of them still has it."""
        if running := self._running.pop(key, None):
            self._free.append(running.slot)
        else:
            self._waiting = deque(job for job in self._waiting if job.key != key)

    def next_step(self) -> DecodeStep | None:
        """Chunks of prompts and new tokens take turns, so that a long prompt stalls nobody."""
        while self._waiting and self._free:
            self._admit(self._waiting.popleft())
        prefilling = [each for each in self._running.values() if len(each.unread) > 1]
        decoding = [each for each in self._running.values() if len(each.unread) == 1]
        self._last_was_prefill = bool(prefilling) and not (decoding and self._last_was_prefill)
        if self._last_was_prefill:
            return self._step(prefilling[:1])
        # As many batches as there are stages keep them all busy.
        share = min(-(-len(self._running) // self._decoder.stages), self._decoder.most_rows)
        for each in decoding[:share]:
            self._running[each.job.key] = self._running.pop(each.job.key)
        return self._step(decoding[:share]) if decoding else None

    def finish(self, step: DecodeStep, logits: Array) -> list[Event]:
        return [
            self._choose(each, own)
            for each, own in zip(step.sampled_jobs, logits, strict=True)
            if each and each.job.key in self._running
        ]

    def _admit(self, job: GenerationJob) -> None:
        kept = {slot: self._reusable_tokens(slot, job) for slot in self._free}
        # All chats share their first tokens, so a slot is preferred only if most of it matches.
        continued = [slot for slot in self._free if 2 * kept[slot] > len(slot.tokens)]
        slot = max(continued, key=kept.__getitem__, default=self._free[0])
        self._free.remove(slot)
        del slot.tokens[kept[slot] :]
        slot.adapter, slot.tenant = job.adapter, job.tenant
        sampler, unread = Sampler(job.sampling, job.prompt), list(job.prompt[kept[slot] :])
        self._running[job.key] = _Running(job, slot, sampler, unread, kept[slot])

    def _reusable_tokens(self, slot: _CacheSlot, job: GenerationJob) -> int:
        """The prompt's last token always runs, since its logits are needed."""
        is_own = (slot.adapter, slot.tenant) == (job.adapter, job.tenant)
        count = min(len(slot.tokens), len(job.prompt) - 1) if is_own else 0
        differs = np.flatnonzero(np.not_equal(slot.tokens[:count], job.prompt[:count]))
        return self._decoder.reusable(int(differs[0]) if len(differs) else count, len(slot.tokens))

    def _step(self, batch: list[_Running]) -> DecodeStep:
        step, chunk = DecodeStep([], []), self._decoder.chunk
        for each in batch:
            tokens, each.unread = each.unread[:chunk], each.unread[chunk:]
            slot = each.slot
            step.rows.append(StepRow(slot.number, tokens, len(slot.tokens), each.job.adapter))
            step.sampled_jobs.append(None if each.unread else each)
            slot.tokens += tokens
        return step

    def _choose(self, running: _Running, logits: Array) -> Event:
        job = running.job
        if not np.isfinite(logits.max()):
            running.slot.tokens.clear()
            self.cancel(job.key)
            return Event(job.key, 0, None, "overflow", running.reused)
        token = job.forced[running.made] if job.forced else running.sampler.choose(logits)
        running.made += 1
        running.unread = [token]
        is_full = running.made == job.most_tokens
        ending = "stop" if token in job.end_tokens else "length" if is_full else None
        if ending:
            self.cancel(job.key)
        return Event(job.key, token, running.sampler.odds(logits, token), ending, running.reused)
