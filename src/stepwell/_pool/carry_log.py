"""Checks the option `carry` against the environments, and says what new instances will lack."""

from stepwell._errors import log
from stepwell._protocol.carried import Carried
from stepwell._protocol.config import WorkerConfig
from stepwell._worker.envs.carry.carrier import essential


class CarryLog:
    """Logs each thing once for a pool, however many of its environments it is true of.

    Attributes:
        initial: Each environment's carried state as it was built.
        against_spares: The labels of the state that keeps some environments from having spares.
    """

    def __init__(self, num_envs: int) -> None:
        self.initial: list[Carried | None] = [None] * num_envs
        self.against_spares: list[str] = []
        self._missing: dict[int, dict[str, list[str]]] = {}
        self._said: set[str] = set()

    def note_built(
        self, env_id: int, carried: Carried | None, missing: dict[str, list[str]]
    ) -> None:
        self.initial[env_id], self._missing[env_id] = carried, missing

    def check_built(self, config: WorkerConfig) -> None:
        """Refuse a name that no environment has, and say if some can have no spares."""
        missing, self._missing = list(self._missing.values()), {}
        for name in config.carry:
            if all(name in own for own in missing):
                close = missing[0][name]
                advice = f"did you mean {close[0]!r}?" if close else "set it in __init__"
                raise ValueError(
                    f"carry names {name!r}, which no layer of a new environment has; {advice}"
                )
        labels = {it: None for own in self.initial for it in essential(own, config.carry)}
        if config.prefetch and labels:
            self.against_spares = list(labels)
            log.warning(
                "No spares are reset ahead, as each reset needs %s from the episode before. To "
                "have the speed of prefetch, keep that state outside the pool.",
                ", ".join(labels),
            )

    def is_new(self, topic: str) -> bool:
        """Return whether this is the first time that the topic comes up."""
        is_new = topic not in self._said
        self._said.add(topic)
        return is_new
