"""Sets the attributes in which SB3's distributions keep their latest use, for callbacks to read."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from stepwell._training.tensors import tensor_of

SET_BY_USE = {
    *("distribution", "distributions", "_latent_sde", "gaussian_actions"),
    *("weights_dist", "exploration_mat", "exploration_matrices"),
}
"""The attributes that change whenever a policy acts."""


class Late:
    """A proxy that makes one of torch's distributions at its first use, since that takes 50 µs."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._made = make, None

    def _real(self) -> Any:
        if self._made is None:
            self._made = self._make()
        return self._made

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._real()[index]

    def __len__(self) -> int:
        return len(self._real())

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._real().__reduce_ex__(protocol)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._real())


def show(holder: Any, device: torch.device, masks: Any, *arguments: Any) -> None:
    """Leave SB3's distribution as `proba_distribution` of these arrays and masks would."""
    held = vars(holder)
    name = "distributions" if "distributions" in held else "distribution"
    held[name] = Late(partial(_distribution, holder, name, device, masks, arguments))
    if len(arguments) == 3:
        held["_latent_sde"] = tensor_of(arguments[2], device)


def _distribution(holder: Any, name: str, device: Any, masks: Any, arguments: Any) -> Any:
    other = copy.copy(holder)
    other.proba_distribution(*[torch.as_tensor(it, device=device) for it in arguments])
    if masks is not None:
        other.apply_masking(masks)
    return getattr(other, name)
