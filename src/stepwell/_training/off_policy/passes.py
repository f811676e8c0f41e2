"""Takes minibatches forward and backward through networks."""

from typing import Any

from stepwell._training import kernels
from stepwell._training.kernels.network import MOST_LAYERS, MOST_NETWORKS, Floats, Network
from stepwell._training.known import UnknownError


class Passes:
    """Holds networks that have the same inputs, and what a forward pass leaves for the backward."""

    def __init__(self, *networks: Network, learns: bool = True) -> None:
        """Unless it `learns`, the gradients of the networks' parameters are not computed."""
        if len(networks) > MOST_NETWORKS or sum(map(len, networks)) > MOST_LAYERS:
            raise UnknownError(f"there are {len(networks)} networks of {len(networks[0])} layers")
        if not learns:
            none = {"weight_gradients": None, "bias_gradients": None}
            networks = tuple(tuple(it._replace(**none) for it in own) for own in networks)  # type: ignore[arg-type]
        self.networks = networks
        self._rows = 0
        self._memory: Any = None

    def forward(self, inputs: Floats, threads: int) -> tuple[Floats, ...]:
        if len(inputs) > self._rows:
            self._rows, self._memory = len(inputs), kernels.reserve(self.networks, len(inputs))
        return kernels.forward(self.networks, inputs, self._memory, threads)

    def backward(self, gradients: Any, threads: int, last_inputs: int = 0) -> Any:
        """Take each network's gradients, and return those of so many last inputs, if any."""
        each = kernels.backward(self.networks, tuple(gradients), self._memory, threads, last_inputs)
        return sum(each[1:], each[0]) if each else None
