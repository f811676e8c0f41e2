"""Joins a rollout's store with what its workers' segments hold, by step and position."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from stepwell._backends.handle import WorkerSlice
from stepwell._backends.process.allowance import available_memory
from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.choices import Choices, Record
from stepwell._buffers.columns import Rows
from stepwell._buffers.copying import copy_value
from stepwell._buffers.finals import read_endings
from stepwell._buffers.info_records import RecordReader
from stepwell._buffers.observations import Observations
from stepwell._buffers.store import Store, layout_of
from stepwell._buffers.table import Schema, Table
from stepwell._buffers.tree import Leaf, Tree
from stepwell._native import fastest
from stepwell._pool.batch import Batch, PlacedOverflow
from stepwell._pool.partition import EnvSubset
from stepwell._protocol.replies import Overflow, Segment
from stepwell._util.nested import gather, map_leaves, objects

if TYPE_CHECKING:
    from stepwell._backends.process.store_files import StoreFile, StoreFiles

_ALWAYS_FITS = 16 << 20
_read_endings = fastest(read_endings)


class BlockSteps:
    """Holds the steps that one worker's environments have taken so far, less their frames.

    Attributes:
        taken: How many steps those are.
        actions: Those of each step. Actions that were given are all there from the start.
        overflows: By frame.
        state: The policy's state after the last step.
        error: What has stopped the rollout, if that was no environment's failure.
    """

    def __init__(self, store: Store, part: WorkerSlice, positions: Rows, stop: int) -> None:
        """`stop` counts the environments of this block and of those before it."""
        self.store, self.part, self.positions = store, part, positions
        self.part_of_choices = slice(stop - len(part.env_ids), stop)
        self._choices = Choices(store.choices[self.part_of_choices])
        self.taken = 0
        self.actions: list[PackedActions] = []
        self.overflows: dict[int, Overflow] = {}
        self.records: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self.state: Any = None
        self.error: BaseException | None = None

    def add(self, segment: Segment) -> None:
        if segment.frames:
            self.store.put(segment.frames, segment.stop, self.positions)
        self.taken, self.state = segment.stop, segment.state
        self.overflows |= segment.overflows
        self._choices.form = segment.form or self._choices.form
        self._read_choices(segment.stop - len(segment.actions))
        self._add_choices(segment.actions, segment.record)

    def read_progress(self) -> None:
        """Count the steps of a lost or paused worker that needed no segment."""
        self.taken = max(self.taken, int(self.store.progress[self.part.positions[0]]))
        self._read_choices(self.taken)

    def go_back(self, table: Table) -> None:
        self.store.go_back_to(self.taken, table, self.part.env_ids, self.positions)

    def clear_next_frame(self) -> None:
        self.store.clear(self.taken + 1, self.positions)

    def _read_choices(self, stop: int) -> None:
        if self._choices.form and stop > len(self.actions):
            self._add_choices(*self._choices.read(range(len(self.actions), stop)))

    def _add_choices(self, actions: list[PackedActions], record: Record) -> None:
        self.actions += actions
        for name, array in record.items():
            self.records[name].append(array)


class RunningRollout:
    """Holds a rollout while its steps are being taken.

    Attributes:
        file: Where the store lies, if workers can write to it.
        blocks: One for each part of the subset.
    """

    def __init__(
        self,
        schema: Schema,
        subset: EnvSubset,
        steps: int,
        has_policy: bool,
        files: "StoreFiles | None",
    ) -> None:
        self.schema, self.steps, self.env_ids = schema, steps, subset.array
        self._layout = layout = layout_of(schema, steps, len(subset.env_ids), has_policy)
        if not (files and files.has_memory_for(layout)):
            _check_memory(layout.dense_bytes, steps, len(subset.env_ids))
        self.file: StoreFile | None
        self.store, self.file = files.allocate(layout) if files else (Store(layout), None)
        stops = accumulate([len(part.env_ids) for part in subset.parts])
        each = zip(subset.parts, subset.positions, stops, strict=True)
        self.blocks = [BlockSteps(self.store, *it) for it in each]

    def take_columns(self, has_records: bool) -> dict[str, NDArray[Any]]:
        """Return the finished store's columns, as arrays that no worker writes again."""
        columns = self.store.columns
        names = [it for it in columns if has_records or not it.endswith("info")]
        if self.file is None:
            return {name: columns[name] for name in names}
        self.file.release(self._layout.dense_bytes, self.store.choices.nbytes)  # They were copied.
        mapped = self.file.users_store(self._layout)
        # The rest are copied, or a user who kept only the rewards would keep the whole file.
        large = ("observation", "final", "info") if mapped else ()
        return {
            name: mapped.columns[name]
            if mapped and name.startswith(large)
            else columns[name].copy()
            for name in names
        }


class RecordedSteps:
    """Holds a whole rollout as the table held each of its steps.

    Attributes:
        columns: The fixed-size results, as `[frame, position, ...]`. Frame 0 is before any step.
        record: What the policy recorded, by name.
        state: The policy's last state, or `None` if it has none.
    """

    def __init__(
        self, taken: RunningRollout, reader: RecordReader, observations: Tree, codec: ActionCodec
    ) -> None:
        self.steps, self.env_ids = taken.steps, taken.env_ids
        self.columns = columns = taken.take_columns(bool(reader.layouts))
        self._reader, blocks = reader, taken.blocks
        self._positions = [block.part.positions for block in blocks]
        self._actions = [block.actions for block in blocks]
        self.record = _joined_records(blocks, self._positions)
        self.state = _joined_states(blocks, self._positions)
        self._tree, self._codec = observations, codec
        self._shape = frames, width = self.steps + 1, len(self.env_ids)
        self._arrays = [columns[it] for it in columns if it.startswith("observation")]
        flat = [array.reshape(frames * width, *array.shape[2:]) for array in self._arrays]
        self._observations = Observations(self._tree, flat, frames * width)
        self._overflows: dict[int, list[PlacedOverflow]] = {}
        for block, positions in zip(blocks, self._positions, strict=True):
            for frame, overflow in block.overflows.items():
                self._overflows.setdefault(frame, []).append((positions, overflow))
                if variable := overflow.variable_observations:
                    rows = [frame * width + position for position in positions]
                    self._observations.write_variable(rows, variable)

    def nested_observations(self) -> Any:
        """Return every frame's observations, with arrays of objects for those that vary in size."""
        fixed = iter(self._arrays)
        variable = iter(self._observations.read_variable(range(self._shape[0] * self._shape[1])))
        return self._tree.join(
            [
                objects(next(variable), self._shape) if leaf.shape is None else next(fixed)
                for leaf in self._tree.leaves
            ]
        )

    def actions(self) -> Any:
        """Return the actions, nested like their space."""
        tree, codec = self._codec.tree, self._codec
        by_block = []
        for actions, positions in zip(self._actions, self._positions, strict=True):
            if (stacked := codec.stack(actions)) is not None:
                by_block.append([stacked])
                continue
            each = [action for packed in actions for action in codec.unpack(packed)]
            shape = self.steps, len(positions)
            by_block.append([_stack_leaf(leaf, each, shape) for leaf in tree.leaves])
        return tree.join([gather(self._positions, 1, *it) for it in zip(*by_block, strict=True)])

    def eventful_steps(self) -> list[int]:
        """Return the steps at which an episode ended, or whose infos are more than numbers."""
        ended = self.columns["terminated"] | self.columns["truncated"]
        frames = set(np.flatnonzero(ended.any(1)).tolist())
        for frame, placed in self._overflows.items():
            frames.update([frame for _, overflow in placed if overflow.infos or overflow.finals])
        return sorted([frame - 1 for frame in frames if frame])

    def batch(self, step: int) -> Batch:
        """Return a step's results, as `Pool.step` would have."""
        columns, frame, width = self.columns, step + 1, len(self.env_ids)
        overflows, endings, infos, final_infos = self._overflows.get(frame, []), [], b"", b""
        if "final" in columns:
            endings = _read_endings(columns["final"][frame], columns["has_final"][frame])
        if "info" in columns:
            infos = columns["info"][frame].tobytes()
        if "final_info" in columns and (overflows or endings):
            final_infos = columns["final_info"][frame].tobytes()
        return Batch(
            *(self.env_ids, self._reader, overflows),
            columns["reward"][frame].copy(),
            columns["terminated"][frame].copy(),
            columns["truncated"][frame].copy(),
            columns["invalid"][frame].tobytes(),
            *(endings, infos, final_infos),
            self._observations.read(slice(frame * width, (frame + 1) * width), copy=True),
        )


def _check_memory(nbytes: int, steps: int, width: int) -> None:
    if nbytes > _ALWAYS_FITS and nbytes > (available := available_memory()):
        raise MemoryError(
            f"a rollout of {steps:,} steps of {width:,} environments needs {nbytes / 1e9:,.1f} "
            f"GB, and {available / 1e9:,.1f} GB are available; take fewer steps at a time"
        )


def _joined_records(blocks: list[BlockSteps], positions: list[Sequence[int]]) -> dict[str, Any]:
    by_block = [
        {name: np.concatenate(arrays) for name, arrays in block.records.items()} for block in blocks
    ]
    shapes = [{name: array.shape[2:] for name, array in it.items()} for it in by_block]
    for other in shapes:
        if other != shapes[0]:
            raise ValueError(
                f"a row of the policy's record has the shapes {shapes[0]} for some "
                f"environments, and {other} for others"
            )
    return {name: gather(positions, 1, *[it[name] for it in by_block]) for name in shapes[0]}


def _joined_states(blocks: list[BlockSteps], positions: list[Sequence[int]]) -> Any:
    states = [block.state for block in blocks]
    if states[0] is None:
        return None
    return map_leaves(lambda *leaves: gather(positions, 0, *leaves), *states)


def _stack_leaf(leaf: Leaf, actions: Sequence[Any], shape: tuple[int, int]) -> NDArray[Any]:
    values = [leaf.pick(action) for action in actions]
    if leaf.shape is None:
        return objects(list(map(copy_value, values)), shape)
    return np.array([np.reshape(value, leaf.shape) for value in values]).reshape(shape + leaf.shape)
