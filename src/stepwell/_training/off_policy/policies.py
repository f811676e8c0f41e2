"""Reads SB3's off-policy policies as networks, and acts for them. What is unknown raises."""

from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from stepwell._training import kernels, latest
from stepwell._training.kernels.network import Floats, Network
from stepwell._training.known import UnknownError, require
from stepwell._training.modules import Weights, features_of
from stepwell._training.off_policy.actors import GaussianActor, StateDependentActor
from stepwell._training.off_policy.passes import Memory, Passes
from stepwell._training.tensors import Arrays, Parameters
from stepwell._training.threads import for_many_passes, for_one_pass

_PART_METHODS = "__call__", "forward", "extract_features", "set_training_mode", "parameters"
_POLICY_METHODS = (
    *("predict", "_predict", "obs_to_tensor", "is_vectorized_observation"),
    *("set_training_mode", "parameters"),
)
_CRITIC = ContinuousCritic, "q1_forward"


class FusedPolicy:
    """Holds a policy's networks, from parts such as `actor` and `critic_target`, and acts.

    Attributes:
        weights: The policy's parameters. This object serves for as long as their watch holds.
        parameters: Those of each part, by its name.
        pairs: For each part that has a target, what `kernels.blend` takes.
    """

    _base: ClassVar[type]
    _parts: ClassVar[dict[str, tuple[Any, ...]]]
    """By the name of each part, its class in SB3 and the further methods that it must have kept."""

    def __init__(self, module: Any, cores: int) -> None:
        require(module, self._base, *_POLICY_METHODS)
        self.module, self.weights, self._cores = module, Weights(module), cores
        self.parts = parts = {name: getattr(module, name) for name in self._parts}
        for name, (base, *methods) in self._parts.items():
            require(parts[name], base, *_PART_METHODS, *methods)
        self.features = features_of([(it, it.features_extractor) for it in parts.values()])
        self._memory = Memory()
        self._read_networks(module)
        self.weights.parameters_of(module)
        self.parameters = {name: self.weights.parameters_of(it) for name, it in parts.items()}
        learners = [name for name in parts if not name.endswith("_target")]
        self.pairs = {
            name: _pairs(self.parameters[f"{name}_target"], self.parameters[name])
            for name in learners
            if f"{name}_target" in parts
        }
        self._sizes = [sum(it[1].size for it in self.parameters[name]) for name in learners]
        self.weights.require_small_or_on_cpu(sum(self._sizes))
        self.weights.watch_modules([parts[name] for name in parts if name not in learners])
        self._action_shape = (-1, *module.action_space.shape)

    def require_parts_of(self, model: Any) -> None:
        """Raise `UnknownError` unless the model's own names for the parts still lead to them."""
        for name, part in self.parts.items():
            if getattr(model, name) is not part:
                raise UnknownError(f"the model's {name} is not its policy's")

    def predict(self, given: Any, deterministic: bool) -> Any:
        """Return the actions of the policy's `predict`, or `None` to leave this input to SB3."""
        batched = self.features.batched(given)
        return batched and self.act(*batched, deterministic)

    def act(self, obs: Any, is_batch: bool, deterministic: bool) -> Any:
        """Return the actions for what `features.batched` has returned, or `None` for a NaN."""
        inputs = self.features(obs)
        threads = for_one_pass(len(inputs) * self._sizes[0], self._cores)
        if (actions := self._act(inputs, deterministic, threads)) is None:
            return None
        self.weights.set_training(False)
        return actions if is_batch else actions.squeeze(0)

    def write(self) -> None:
        """Put the arrays into the tensors, where they are not views of those."""
        self.weights.write()

    def threads(self, rows: int) -> int:
        """Return how many threads should work on minibatches of this size."""
        return for_many_passes(rows * sum(self._sizes), self._cores)

    def _passes(self, *networks: Network, learns: bool) -> Passes:
        """Return passes in the shared memory: no other may run before a backward pass."""
        return Passes(*networks, learns=learns, memory=self._memory)

    def _read_networks(self, module: Any) -> None:
        raise NotImplementedError

    def _act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        raise NotImplementedError


class DqnPolicy(FusedPolicy):
    _base = dqn.DQNPolicy
    _parts: ClassVar = dict.fromkeys(["q_net", "q_net_target"], (dqn.QNetwork, "_predict"))

    def _read_networks(self, module: Any) -> None:
        self.q_net = self._passes(self.weights.network(module.q_net.q_net), learns=True)
        self.q_net_target = self._passes(
            self.weights.network(module.q_net_target.q_net), learns=False
        )

    def _act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        (values,) = kernels.forward(self.q_net.networks, inputs, None, threads)
        return None if kernels.has_nan(values) else values.argmax(1)


class ActorCriticPolicy(FusedPolicy):
    """A policy with critics of an observation and an action, and an actor that acts within ±1."""

    def require_parts_of(self, model: Any) -> None:
        super().require_parts_of(model)
        if [model.critic.q_networks, model.critic_target.q_networks] != self._listed:
            raise UnknownError("the list of critics has been changed")

    def _read_networks(self, module: Any) -> None:
        space = module.action_space
        if not (isinstance(space, spaces.Box) and space.dtype in (np.float32, np.float64)):
            raise UnknownError(f"an action is of {space}")
        if not module.squash_output:
            raise UnknownError("the policy's actions are not squashed")
        self._listed = [[*module.critic.q_networks], [*module.critic_target.q_networks]]
        critics, targets = ([*map(self.weights.network, it)] for it in self._listed)
        if not critics or any(len(it[-1].biases) != 1 for it in critics + targets):
            raise UnknownError("the critics don't give one value each")
        self.critic = self._passes(*critics, learns=True)
        self.critic_target = self._passes(*targets, learns=False)
        self._read_actor(module, critics)

    def _act(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        if (actions := self._squashed(inputs, deterministic, threads)) is None:
            return None
        return self.module.unscale_action(actions.reshape(self._action_shape))

    def _read_actor(self, module: Any, critics: list[Network]) -> None:
        raise NotImplementedError

    def _squashed(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        raise NotImplementedError


class Td3Policy(ActorCriticPolicy):
    _base = td3.TD3Policy
    _parts: ClassVar = {"actor": (td3.Actor,), "actor_target": (td3.Actor,)}
    _parts |= {"critic": _CRITIC, "critic_target": _CRITIC}

    def _read_actor(self, module: Any, critics: list[Network]) -> None:
        self.actor = Passes(self.weights.network(module.actor.mu))
        self.actor_target = self._passes(self.weights.network(module.actor_target.mu), learns=False)
        self.critic_of_actor = self._passes(critics[0], learns=False)

    def _squashed(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        (actions,) = kernels.forward(self.actor.networks, inputs, None, threads)
        return None if kernels.has_nan(actions) else actions


class SacPolicy(ActorCriticPolicy):
    _base = sac.SACPolicy
    _parts: ClassVar = {
        "actor": (sac.Actor, "get_action_dist_params", "action_log_prob", "reset_noise"),
        "critic": _CRITIC,
        "critic_target": _CRITIC,
    }
    _entropy: tuple[Arrays, Parameters] | None = None

    def write(self) -> None:
        super().write()
        if self._entropy:
            self._entropy[0].write()

    def entropy(self, log_coefficient: Any) -> tuple[Arrays, Parameters]:
        """Return the model's `log_ent_coef` as the one parameter of an optimiser."""
        kept = self._entropy
        if kept and kept[1][0][0] is log_coefficient and kept[0].watch.tensors_hold():
            kept[0].read()
            return kept
        if log_coefficient.shape != (1,):
            raise UnknownError("the entropy coefficient is not one number")
        holder = Arrays()
        self._entropy = holder, [(log_coefficient, holder.of(log_coefficient), np.zeros(1, "f4"))]
        return self._entropy

    def _read_actor(self, module: Any, critics: list[Network]) -> None:
        kind = StateDependentActor if module.actor.use_sde else GaussianActor
        self.actor: Any = kind(module.actor, self.weights, self._memory)
        self.critic_of_actor = self._passes(*critics, learns=False)
        self.weights.watch.add_object(module.actor.action_dist, latest.SET_BY_USE)

    def _squashed(self, inputs: Floats, deterministic: bool, threads: int) -> Any:
        return self.actor.act(inputs, deterministic, threads)


def _pairs(targets: Parameters, sources: Parameters) -> tuple[tuple[Floats, Floats], ...]:
    if [it[1].shape for it in targets] != [it[1].shape for it in sources]:
        raise UnknownError("a target network has another shape than its source")
    return tuple((target[1], source[1]) for target, source in zip(targets, sources, strict=True))
