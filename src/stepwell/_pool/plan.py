"""Takes a plain lock step in one call of C, which posts, waits and copies. See `_native/plan.c`.

A step is plain if it is of every environment, its actions are one array, and no worker has anything
to say that the table does not hold. Such a step changes nothing in the pool but its workers' counts
of commands, and no signal handler can run within C. So it needs neither the guard nor futures.

The plan is on from the end of one `Pool.step` until any call enters the guard. That ends it: the
workers' handles get its count, any journal gets its actions, and a step that did not turn out plain
gets its futures after all.

So a step of the plan always follows a whole step whose replies the pool has read without an error.
The pool then holds the same variable-size observations as the workers, and only these steps let a
worker omit text that has not changed. No other call has to keep the two alike.
"""

from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import TYPE_CHECKING, Any

from stepwell._backends import wire
from stepwell._backends.handle import Future, WorkerHandle
from stepwell._buffers.buffers import Readers
from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Tree
from stepwell._native import extension
from stepwell._pool.batch import Batch
from stepwell._protocol.commands import OMITS_SAME_TEXT
from stepwell._worker.envs.exits import note_interrupt

if TYPE_CHECKING:
    from stepwell._pool.worker_group import WorkerGroup

_FIRST_LEAF = Readers._fields.index("observations")
_MOST_KEPT_STEPS = 256
"""After so many, one step takes the general way, so that the journal can drop old actions."""


class StepPlan:
    """Holds all that a step of every environment needs, prepared once."""

    def __init__(self, group: "WorkerGroup", schema: Schema, copies: bool) -> None:
        self._group, self._copies = group, copies
        self._env_ids, self._reader = group.partition.everyone.array, group.states.records
        self._shape = schema.num_envs, *(schema.action_space.shape or ())
        tree = Tree(schema.observation_space)
        self._join = None if tree.is_flat else tree.join
        self._native: Any = _OFF
        self._made_for: tuple[list[WorkerHandle], bool] = [], False
        self._waited_ns = 0
        self._futures: list[Future] = []
        self._finishing: FrameType | None = None

    @classmethod
    def of(cls, group: "WorkerGroup", schema: Schema, copies: bool) -> "StepPlan | None":
        """Return a plan for a pool, or `None` if none of its steps could be plain."""
        actions, observations = Tree(schema.action_space), group.states.table.buffers.observations
        is_possible = (
            hasattr(extension, "Plan")
            and hasattr(getattr(group.handles[0].worker, "link", None), "for_plan")
            and actions.is_flat
            and actions.leaves[0].shape is not None
            and not (schema.agent_spaces or observations.batch_themselves)
        )
        return cls(group, schema, copies) if is_possible else None

    @property
    def waited(self) -> float:
        """The seconds for which its steps have waited for workers."""
        return float(self._waited_ns + self._native.waited_ns) / 1e9

    @property
    def is_in_call(self) -> bool:
        """Whether a step has begun and not returned, as a signal handler may find."""
        return bool(self._native.is_in_call)

    def is_used_by_another(self, thread: int) -> bool:
        """Return whether a step is running on a thread other than this one."""
        return self.is_in_call and self._native.thread != thread

    def step(self, actions: Any, finish: Callable[[list[Future]], Batch]) -> Batch | None:
        """Take a step, or return `None` if the plan is off or these are no actions for it.

        One that does not turn out plain is left to `finish`, which is called within the guard.
        """
        native = self._native
        if native.is_in_call:
            return None
        try:
            results = native.step(actions)
            if results:
                if self._join:
                    results = *results[:_FIRST_LEAF], self._join(results[_FIRST_LEAF:])
                return Batch(self._env_ids, self._reader, (), *results)
            if results is None:
                return None
            self._finishing = _getframe()
            with self._group.guard:
                futures, self._futures, native.is_in_call = self._futures, [], False
                return finish(futures)
        except BaseException as raised:
            if native.is_in_call:
                note_interrupt(raised, self._group.guard)
                self._group.guard.forget_unfinished_step()
            raise
        finally:
            native.is_in_call, self._finishing = False, None

    def begin(self) -> None:
        """Have the next step take the plan. Call it within the guard, after a whole step."""
        group = self._group
        if not group.handles or any([handle.unanswered for handle in group.handles]):
            return  # A signal handler has used the pool meanwhile.
        if group.states.need_reset:
            return  # An abandoned step has failed meanwhile.
        made_for = group.handles, bool(self._reader.layouts)
        if made_for != self._made_for:
            self._make(*made_for)
        self._native.begin([handle.answered for handle in group.handles])
        group.guard.plan = self

    def end(self, frame: FrameType | None = None) -> bool | None:
        """Turn the plan off, for a call from `frame`. Return `None` if a thread is within it.

        Otherwise return whether the call comes from a signal handler while a step still waits.
        """
        if (ended := self._native.end()) is None:
            return None
        (steps, actions, messages), group = ended, self._group
        for handle in self._made_for[0]:
            handle.answered += steps
        if steps and group.states.journal:
            group.states.journal.note_plain_steps(actions)
        if messages:
            each = zip(group.partition.everyone.parts, messages, strict=True)
            self._futures = [Future(part, wire.decode_command(it), it) for part, it in each]
            for future in self._futures:
                group.handles[future.part.worker].adopt(future)
        if self._futures and self.is_in_call:
            if frame is not self._finishing:
                return True
        else:
            self._futures = []
        group.guard.plan = None
        return False

    def close(self) -> None:
        """Turn the plan off, and let go of the table and the links."""
        self.end()
        self._replace(_OFF)
        self._made_for = [], False

    def _make(self, handles: list[WorkerHandle], has_records: bool) -> None:
        group = self._group
        links = tuple(
            (*handle.worker.link.for_plan(), block.start, block.stop)  # type: ignore[attr-defined]
            for handle, block in zip(handles, group.partition.blocks, strict=True)
        )
        # Each reader is itself written in C, so that no handler can run between two of them.
        buffers = group.states.table.buffers
        *readers, _ = buffers.readers(slice(None), self._copies, has_records)
        readers += buffers.observations.leaf_readers(self._copies)
        mark = OMITS_SAME_TEXT if buffers.observations.vary_in_size else 0
        most_kept = _MOST_KEPT_STEPS if group.states.journal else 0
        self._replace(extension.Plan(links, self._shape, tuple(readers), mark, most_kept))
        self._made_for = list(handles), has_records

    def _replace(self, native: Any) -> None:
        self._waited_ns += self._native.waited_ns
        self._native = native


class _Off:
    """Stands in for the C object before there is one, and after `close`."""

    is_in_call, waited_ns = False, 0

    def step(self, actions: Any) -> None:
        return None

    def end(self) -> tuple[int, list[Any], list[bytes]]:
        return 0, [], []


_OFF = _Off()
