"""Checks the option `carry` against the environments, and says what new instances will lack."""

from collections.abc import Sequence

from stepwell._envs.carry.carrier import essential
from stepwell._envs.carry.files import Outputs
from stepwell._envs.carry.layers import outputs_of
from stepwell._errors import StateWarning, log, warn_user
from stepwell._protocol.carried import Carried
from stepwell._protocol.config import WorkerConfig


class CarryLog:
    """Logs each thing once for a pool, however many of its environments it is true of.

    Attributes:
        initial: Each environment's carried state as it was built.
    """

    def __init__(self, num_envs: int) -> None:
        self.initial: list[Carried | None] = [None] * num_envs
        self._missing: dict[int, dict[str, list[str]]] = {}
        self._said: set[str] = set()

    def note_built(
        self, env_id: int, carried: Carried | None, missing: dict[str, list[str]]
    ) -> None:
        self.initial[env_id], self._missing[env_id] = carried, missing

    def check_built(self, config: WorkerConfig) -> None:
        """Refuse a name that no environment has, and warn of state that spares will lack."""
        missing, self._missing = list(self._missing.values()), {}
        for name in config.carry:
            if all(name in own for own in missing):
                close = missing[0][name]
                advice = f"did you mean {close[0]!r}?" if close else "set it in __init__"
                raise ValueError(
                    f"carry names {name!r}, which no layer of a new environment has; {advice}"
                )
        if config.prefetch and (labels := _apart_in_spares(self.initial, config)):
            message = (
                f"With prefetch, {', '.join(labels)} can't be carried: each spare keeps its own, "
                "and a checkpoint has none. Use a vector wrapper, or prefetch=0."
            )
            warn_user(StateWarning(message))

    def is_new(self, topic: str) -> bool:
        """Return whether this is the first time that the topic comes up."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new

    def warn_once(self, topic: str, message: str) -> None:
        if self.is_new(topic):
            log.warning("%s", message)


def _apart_in_spares(initial: Sequence[Carried | None], config: WorkerConfig) -> list[str]:
    labels = [label for own in initial for label in essential(own, config.carry)]
    if any(Outputs.MONITOR in outputs_of(own) for own in initial):
        labels.append("the file of Monitor")
    return list(dict.fromkeys(labels))
