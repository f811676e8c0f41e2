"""Takes minibatches forward and backward through networks."""

from typing import Any

from stepwell._training import kernels
from stepwell._training.kernels.network import MOST_LAYERS, MOST_NETWORKS, Floats, Network
from stepwell._training.known import UnknownError


class Memory:
    """Holds what the latest forward pass left for its backward pass.

    Passes that never overlap share one, so that more of a step's data stays in the cache.
    """

    reserved: Any = ()


class Passes:
    """Runs networks that have the same inputs, forward and backward."""

    def __init__(
        self, *networks: Network, learns: bool = True, memory: Memory | None = None
    ) -> None:
        """Unless it `learns`, the gradients of the networks' parameters are not computed."""
        if len(networks) > MOST_NETWORKS or sum(map(len, networks)) > MOST_LAYERS:
            raise UnknownError(f"there are {len(networks)} networks of {len(networks[0])} layers")
        if not learns:
            none = {"weight_gradients": None, "bias_gradients": None}
            networks = tuple(tuple(it._replace(**none) for it in own) for own in networks)  # type: ignore[arg-type]
        self.networks = networks
        self._rows, self._memory = 0, memory or Memory()

    def forward(self, inputs: Floats, threads: int) -> tuple[Floats, ...]:
        memory = self._memory
        if len(inputs) > self._rows:
            needed = kernels.reserve(self.networks, len(inputs))
            self._rows, memory.reserved = len(inputs), max(memory.reserved, needed, key=len)
        return kernels.forward(self.networks, inputs, memory.reserved, threads)

    def backward(self, gradients: Any, threads: int, last_inputs: int = 0) -> Any:
        """Take each network's gradients, and return those of so many last inputs, if any."""
        reserved = self._memory.reserved
        each = kernels.backward(self.networks, tuple(gradients), reserved, threads, last_inputs)
        return sum(each[1:], each[0]) if each else None
