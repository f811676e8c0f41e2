"""Runs the episode of a failure file, up to and including the failing call."""

import operator
import pdb
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import typer

from stepwell._bench.guard import mark, watched
from stepwell._buffers.buffers import Buffers
from stepwell._buffers.table import Schema
from stepwell._cli.environments import mistake
from stepwell._cli.errors import FAILED, CommandError
from stepwell._cli.replay_env import Naming, build
from stepwell._cli.replay_film import Film
from stepwell._envs.builder import Builder
from stepwell._envs.carry import layers
from stepwell._envs.global_generators import GlobalGenerators
from stepwell._envs.instance import LocalInstance
from stepwell._policies.deadlines import Deadlines, Stage
from stepwell._pool.storage.failure_file import FailureFile
from stepwell._protocol.carried import Carried
from stepwell._protocol.payloads import ByReference
from stepwell._protocol.state import Reproducer
from stepwell._recovery.replayer import Replayer


@dataclass(frozen=True)
class Survived:
    """The failing call has returned. `same` says whether the steps before it were as recorded."""

    same: bool


Event = str | Deadlines | Survived | CommandError
"""A line to print, the deadlines of the failing call, or the outcome."""


def run_episode(
    stored: FailureFile, naming: Naming, video: Path | None, last: Deadlines, stops: bool
) -> Iterator[Event]:
    """Replay a failure file's episode, yielding events, and raise what the environment raises.

    With `stops`, the failing call is made in a debugger.
    """
    remarks: list[str] = []
    make = partial(watched, partial(build, stored, naming, remarks.append), ())
    try:
        instance = Builder(stored.vector_rewards, GlobalGenerators())(0, ByReference(make), 0)
    except Exception as error:
        if (advice := mistake(naming.env or "the environment", error)) is None:
            raise
        yield advice
        return
    with closing(instance):
        yield from remarks
        try:
            yield from _run(instance, stored, video, last, stops)
        except CommandError as error:
            yield error


def _run(
    instance: LocalInstance, stored: FailureFile, video: Path | None, last: Deadlines, stops: bool
) -> Iterator[Event]:
    reproducer, own, film = stored.reproducer, instance.describe(), Film(instance, video)
    rewards = own.reward_space if stored.vector_rewards or own.multi_agent else None
    replayer = Replayer(Schema(1, own.observation_space, own.action_space, rewards))
    for setting in reproducer.episode.settings:
        mark(Stage.RESET)
        instance.apply(setting)
    instance.carry(layers.put, layers.Put(Carried(reproducer.carried)))
    call: Any = _step_through if stops else operator.call
    if reproducer.episode.digest is None:
        yield last
        call(partial(replayer.run, instance, reproducer.episode, mark))
        yield Survived(same=True)
        return

    def before(stage: Stage) -> None:
        film.shoot(stage)
        mark(stage)

    same = replayer.run(instance, reproducer.episode, before)
    if film.finish():
        yield f"Wrote {video}."
    outcome = "as recorded" if same else "but their results differ from those recorded"
    yield f"Replayed the reset and {len(reproducer.episode.actions):,} steps, {outcome}."
    yield last
    call(partial(_make_failing_call, instance, reproducer, replayer.buffers))
    yield Survived(same)


def _step_through(function: Callable[[], Any]) -> None:
    if pdb.runcall(function) is None:  # The user has quit.
        raise typer.Exit(FAILED)


def _make_failing_call(instance: LocalInstance, reproducer: Reproducer, buffers: Buffers) -> bool:
    # The results are written as a pool writes them, since that may be what failed.
    for action in reproducer.actions:
        mark(Stage.STEP)
        observation, reward, terminated, truncated, _ = instance.step(action)
        buffers.observations.write(0, observation)
        buffers.rewards.write(0, reward)
        buffers.terminated[0], buffers.truncated[0] = terminated, truncated
    if reproducer.resets:
        mark(Stage.RESET)
        buffers.observations.write(0, instance.reset(None, reproducer.reset_options)[0])
    return True
