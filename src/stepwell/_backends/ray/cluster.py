"""Joins or starts Ray, and places actors on its nodes."""

import os
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stepwell._backends.context.state import CallerState
from stepwell._backends.process import maths_threads
from stepwell._backends.ray import placement
from stepwell._backends.ray.node import CallerSetUp, Node
from stepwell._backends.ray.remote import RemoteNode

DEFAULT_WAIT = 30.0

_POLL_SECONDS = 0.2  # Ray's view of what is free lags by about half of this.
_START_SECONDS, _START_SECONDS_WITH_RUNTIME_ENV = 60.0, 660.0

_Actor = ray.remote(Node)


class Cluster:
    """One pool's use of a Ray cluster.

    Ray is left as it was found: a connection made for pools ends with the last of them.
    """

    _users_of_our_connection = 0

    def __init__(self, options: Mapping[str, Any], context: str | None, heartbeat: float) -> None:
        self._options = dict(options)
        self.wait = float(self._options.pop("wait", DEFAULT_WAIT))
        _Actor.options(**self._options)  # Ray checks them.
        self._demand = placement.Demand.of(self._options)
        self._heartbeat = heartbeat
        given = (self._options.get("runtime_env") or {}).get("env_vars", {})
        maths = {name: given.get(name, os.environ.get(name)) for name in maths_threads.VARIABLES}
        paths = list(map(os.path.abspath, sys.path))
        self._set_up = CallerSetUp(context, CallerState.capture(context is None), paths, maths)
        self._connected = bool(Cluster._users_of_our_connection) or not ray.is_initialized()
        if not ray.is_initialized():
            ray.init(**{} if os.environ.get("RAY_ADDRESS") else {"include_dashboard": False})
        Cluster._users_of_our_connection += self._connected

    def free_cpus(self) -> int:
        """Return how many CPUs are free on the nodes that could hold an actor.

        It looks twice, since the CPUs of a pool that has just closed come back node by node.
        """
        first = placement.usable_cpus(available_resources_per_node(), self._demand)
        time.sleep(_POLL_SECONDS)
        return max(first, placement.usable_cpus(available_resources_per_node(), self._demand))

    def place(
        self, workers: int, wait: float, avoid: Collection[str] = (), fewer: bool = False
    ) -> dict[RemoteNode, int]:
        """Start actors with room for `workers`, and return each with its number of workers.

        Raises `RuntimeError` if there is no room within `wait` seconds. Nodes whose ids are in
        `avoid` are not used. With `fewer`, room for one worker is enough.
        """
        deadline = time.monotonic() + wait
        while True:
            free = {k: own for k, own in available_resources_per_node().items() if k not in avoid}
            shares = placement.share_out(free, self._demand, workers)
            problem = placement.shortage(free, self._demand, workers)
            if sum(shares.values()) >= (1 if fewer else workers):
                try:
                    return self._start(shares)
                except (
                    ray.exceptions.RayActorError,
                    ray.exceptions.ActorUnschedulableError,
                ) as error:
                    problem = f"an actor could not be started ({error})"
                except ray.exceptions.GetTimeoutError:
                    problem = "something else took the resources that were free"
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    f"the Ray cluster had no room within {wait:g} s: {problem}. Ask for less, add "
                    'nodes, or wait longer with ray_options={"wait": seconds}'
                )
            time.sleep(_POLL_SECONDS)

    def leave(self) -> None:
        """Stop using Ray, and shut down a connection made for pools if no other pool uses it."""
        connected, self._connected = self._connected, False
        Cluster._users_of_our_connection -= connected
        if connected and not Cluster._users_of_our_connection:
            ray.shutdown()

    def _start(self, shares: dict[str, int]) -> dict[RemoteNode, int]:
        """Start an actor on each of these nodes, and wait for all. If one fails, kill them all."""
        actors = {
            node_id: _Actor.options(
                **{"num_cpus": count, **self._options},
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            ).remote(self._set_up, count)
            for node_id, count in shares.items()
        }
        slow = "runtime_env" in self._options
        try:
            readiness = [actor.__ray_ready__.remote() for actor in actors.values()]
            ray.get(readiness, timeout=_START_SECONDS_WITH_RUNTIME_ENV if slow else _START_SECONDS)
        except BaseException:
            for actor in actors.values():
                ray.kill(actor)
            raise
        return {RemoteNode(actors[key], key, self._heartbeat): shares[key] for key in shares}
