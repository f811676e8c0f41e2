"""Puts the segments that a rollout's blocks have recorded together, by step and position."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwell._backends.handle import WorkerSlice
from stepwell._backends.process.allowance import available_memory
from stepwell._buffers.actions import ActionCodec, PackedActions
from stepwell._buffers.columns import Rows
from stepwell._buffers.copying import copy_value
from stepwell._buffers.info_records import RECORD_BYTES, RecordReader
from stepwell._buffers.observations import Observations
from stepwell._buffers.table import Schema
from stepwell._buffers.tree import Leaf, Tree
from stepwell._pool.batch import Batch
from stepwell._pool.partition import EnvSubset
from stepwell._protocol.replies import Segment, StepExtras
from stepwell._rollouts.nested import gather, map_leaves, objects
from stepwell._rollouts.recorder import frame_type

_RESULTS = "observation", "episode_start", "reward", "terminated", "truncated"
_ALWAYS_FITS = 16 << 20


class BlockSteps:
    """Holds the steps that one worker's environments have taken so far.

    Attributes:
        actions: Those of each step. So its length is the number of steps.
        last_frame: The rows after the latest of them, with a field for each column.
        state: The policy's state after it.
        error: What has stopped the rollout, if that was no environment's failure.
    """

    def __init__(self, whole: "RecordedSteps", part: WorkerSlice, where: Rows) -> None:
        self.part = part
        self.where = where
        self.actions: list[PackedActions] = []
        self.extras: dict[int, StepExtras] = {}
        self.records: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self.last_frame: Any = None
        self.state: Any = None
        self.error: BaseException | None = None
        self._columns, self._observations = whole.columns, whole.observations
        self._width = len(whole.env_ids)
        self._frame_type = frame_type(whole.schema, len(part.env_ids))

    def add(self, segment: Segment) -> None:
        frames, end = np.frombuffer(segment.frames, self._frame_type), segment.stop + 1
        for name, column in self._columns.items():
            column[end - len(frames) : end, self.where] = frames[name]
        if len(frames):
            self.last_frame = frames[-1]
        self.actions += segment.actions
        self.extras |= segment.extras
        self.state = segment.state
        for name, array in segment.record.items():
            self.records[name].append(array)
        if self._observations.vary_in_size:
            for frame, (overflow, *_) in segment.extras.items():
                assert overflow is not None
                rows = [frame * self._width + position for position in self.part.positions]
                self._observations.write_variable(rows, overflow.variable_observations or [])


class RecordedSteps:
    """Holds a whole rollout as the table held each of its steps.

    Attributes:
        columns: The fixed-size results, as `[frame, position, ...]`. Frame 0 is before any step.
        observations: The same observations and those that vary in size, frame after frame.
    """

    def __init__(self, schema: Schema, subset: EnvSubset, steps: int, reader: RecordReader) -> None:
        self.schema, self.steps, self.env_ids = schema, steps, subset.array
        self._reader = reader
        self._tree = Tree(schema.observation_space)
        self._shape = frames, width = steps + 1, len(subset.env_ids)
        frame = frame_type(schema, width)
        _check_memory(frames * frame.itemsize, steps, width)
        self.columns = {
            name: np.empty((frames, *frame[name].shape), frame[name].base)
            for name in frame.names or ()
            if name.startswith(_RESULTS)
        }
        self._arrays = [self.columns[it] for it in self.columns if it.startswith("observation")]
        flat = [array.reshape(frames * width, *array.shape[2:]) for array in self._arrays]
        self.observations = Observations(self._tree, flat, frames * width)
        self.blocks = [
            BlockSteps(self, *each) for each in zip(subset.parts, subset.positions, strict=True)
        ]
        self._positions = [block.part.positions for block in self.blocks]
        self._final_type = schema.final_type

    def nested_observations(self) -> Any:
        """Return every frame's observations, with arrays of objects for those that vary in size."""
        fixed = iter(self._arrays)
        variable = iter(self.observations.read_variable(range(self._shape[0] * self._shape[1])))
        return self._tree.join(
            [
                objects(next(variable), self._shape) if leaf.shape is None else next(fixed)
                for leaf in self._tree.leaves
            ]
        )

    def actions(self) -> Any:
        """Return the actions, nested like their space."""
        tree, codec = Tree(self.schema.action_space), ActionCodec(self.schema.action_space)
        by_block = []
        for block in self.blocks:
            if (stacked := codec.stack(block.actions)) is not None:
                by_block.append([stacked])
                continue
            each = [action for packed in block.actions for action in codec.unpack(packed)]
            shape = self.steps, len(block.part.env_ids)
            by_block.append([_stack_leaf(leaf, each, shape) for leaf in tree.leaves])
        return tree.join([gather(self._positions, 1, *it) for it in zip(*by_block, strict=True)])

    def record(self) -> dict[str, NDArray[Any]]:
        """Return what the policy recorded, by name."""
        by_block = [
            {name: np.concatenate(arrays) for name, arrays in block.records.items()}
            for block in self.blocks
        ]
        shapes = [{name: array.shape[2:] for name, array in it.items()} for it in by_block]
        for other in shapes:
            if other != shapes[0]:
                raise ValueError(
                    f"a row of the policy's record has the shapes {shapes[0]} for some "
                    f"environments, and {other} for others"
                )
        return {
            name: gather(self._positions, 1, *[it[name] for it in by_block]) for name in shapes[0]
        }

    def state(self) -> Any:
        """Return the policy's last state, or `None` if it has none."""
        states = [block.state for block in self.blocks]
        if states[0] is None:
            return None
        return map_leaves(lambda *leaves: gather(self._positions, 0, *leaves), *states)

    def valid(self) -> NDArray[np.bool_]:
        valid = np.ones((self.steps, len(self.env_ids)), np.bool_)
        for block in self.blocks:
            for frame, (overflow, *_) in block.extras.items():
                for index in overflow.invalid if overflow else ():
                    valid[frame - 1, block.part.positions[index]] = False
        return valid

    def eventful_steps(self) -> list[int]:
        """Return the steps at which an episode ended, or whose infos are more than numbers."""
        frames = {
            frame
            for block in self.blocks
            for frame, (overflow, _, endings, _) in block.extras.items()
            if endings or (overflow and (overflow.infos or overflow.finals))
        }
        return sorted([frame - 1 for frame in frames])

    def batch(self, step: int) -> Batch:
        """Return a step's results, as `Pool.step` would have."""
        frame, width = step + 1, len(self.env_ids)
        overflows, endings, records, final_records = [], [], [], []
        for block in self.blocks:
            if extras := block.extras.get(frame):
                overflow, infos, finals, final_infos = extras
                positions = block.part.positions
                overflows += [(positions, overflow)] if overflow else []
                endings += [(positions[index], self._final(data)) for index, data in finals]
                records += [(block.where, infos)] if infos else []
                final_records += [(block.where, final_infos)] if final_infos else []
        return Batch(
            self.env_ids,
            self.observations.read(slice(frame * width, (frame + 1) * width), copy=True),
            self.columns["reward"][frame].copy(),
            self.columns["terminated"][frame].copy(),
            self.columns["truncated"][frame].copy(),
            endings,
            overflows,
            (self._reader, _joined(records, width), _joined(final_records, width)),
        )

    def _final(self, data: bytes) -> NDArray[Any]:
        assert self._final_type is not None
        return np.ndarray(*self._final_type, bytearray(data))


def _check_memory(nbytes: int, steps: int, width: int) -> None:
    """Refuse a rollout that won't fit. The workers' copy and the caller's exist together."""
    if nbytes > _ALWAYS_FITS and 2 * nbytes > (available := available_memory()):
        raise MemoryError(
            f"a rollout of {steps:,} steps of {width:,} environments needs {2 * nbytes / 1e9:,.1f} "
            f"GB, and {available / 1e9:,.1f} GB are available; take fewer steps at a time"
        )


def _stack_leaf(leaf: Leaf, actions: Sequence[Any], shape: tuple[int, int]) -> NDArray[Any]:
    values = [leaf.pick(action) for action in actions]
    if leaf.shape is None:
        return objects(list(map(copy_value, values)), shape)
    return np.array([np.reshape(value, leaf.shape) for value in values]).reshape(shape + leaf.shape)


def _joined(records: list[tuple[Rows, bytes]], width: int) -> bytes:
    """Return the info records of a whole batch, from those of the blocks that have any."""
    if not records:
        return b""
    whole = np.zeros(width, f"V{RECORD_BYTES}")
    for where, data in records:
        whole[where] = np.frombuffer(data, whole.dtype)
    return whole.tobytes()
