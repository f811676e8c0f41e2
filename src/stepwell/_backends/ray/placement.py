"""Decides how many workers each node gets, from what Ray says is free. No I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Free = Mapping[str, Mapping[str, float]]
"""The amounts that are free, by node and then by resource."""


@dataclass(frozen=True)
class Demand:
    """What each actor needs. Unless `cpus` is given, it also needs a CPU for each worker."""

    resources: dict[str, float]
    cpus: float | None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Demand":
        """Return the demand of an actor with these Ray options."""
        named = {"GPU": "num_gpus", "memory": "memory", "CPU": "num_cpus"}
        resources = {name: options[key] for name, key in named.items() if options.get(key)}
        return cls({**resources, **(options.get("resources") or {})}, options.get("num_cpus"))

    def room(self, free: Mapping[str, float]) -> float:
        """Return how many workers fit on a node that has these resources free."""
        if any(free.get(name, 0) < amount for name, amount in self.resources.items()):
            return 0
        return math.floor(free.get("CPU", 0)) if self.cpus is None else math.inf


def share_out(free: Free, demand: Demand, workers: int) -> dict[str, int]:
    """Divide workers among the nodes, as evenly as those have room for.

    The shares may add up to less than `workers`.
    """
    room = {node: demand.room(own) for node, own in free.items()}
    shares: dict[str, int] = {}
    for rank, node in enumerate(sorted(room, key=lambda node: (room[node], node))):
        left = workers - sum(shares.values())
        if share := int(min(room[node], left // (len(room) - rank))):
            shares[node] = share
    return shares


def usable_cpus(free: Free, demand: Demand) -> int:
    """Return how many CPUs the actors could use, on all the nodes that meet the demand."""
    suitable = [own for own in free.values() if demand.room(own)]
    return sum(max(int(demand.cpus or own.get("CPU", 0)), 1) for own in suitable)


def shortage(free: Free, demand: Demand, workers: int) -> str:
    """Return words for what the cluster lacks, for the error when workers can't be placed."""
    for name, amount in demand.resources.items():
        most = max([own.get(name, 0) for own in free.values()], default=0)
        if most < amount:
            return f"each actor needs {amount:g} {name}, and no node has more than {most:g} free"
    if demand.cpus is not None:
        return f"no one node has all of {demand.resources} free"
    room = sum(map(demand.room, free.values()))
    where = f" on nodes that also have {demand.resources}" if demand.resources else ""
    return f"{workers} workers need {workers} CPU, and {room:g} are free{where}"
