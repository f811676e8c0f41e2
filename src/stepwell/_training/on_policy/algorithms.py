"""Subclasses of SB3's on-policy algorithms, which give the same run with the kernels."""

import inspect
from typing import Any, ClassVar, Literal

import stable_baselines3
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from stepwell._training.algorithm import Fused
from stepwell._training.dynamo import without_dynamo
from stepwell._training.known import UnknownError, changed_method, is_unchanged, require
from stepwell._training.on_policy import workers
from stepwell._training.on_policy.policy import FusedPolicy, TorchPolicy
from stepwell._training.on_policy.rollout import Collection, base_of_buffer
from stepwell._training.on_policy.update import Update, flatten, train_a2c, train_ppo
from stepwell._training.optimizer import FusedOptimizer, require_known
from stepwell._training.vec_envs import faster_steps, layers_of

Rollouts = Literal["auto", "workers"]
_SAMPLING = "get", "_get_samples", "to_torch"


class OnPolicy(Fused, OnPolicyAlgorithm):
    """A mixin that fuses the rollouts and updates of one of SB3's on-policy algorithms."""

    rollouts: Rollouts = "auto"
    _has_masks: ClassVar[bool] = False
    _fused_policy = FusedPolicy

    def __init_subclass__(cls, replaces: Any = None, **keywords: Any) -> None:
        """Add the keyword `rollouts` to the constructor of a class that `replaces` SB3's."""
        super().__init_subclass__(replaces, **keywords)
        if replaces is None:
            return

        def construct(self: Any, *args: Any, rollouts: Rollouts = "auto", **kwargs: Any) -> None:
            if rollouts not in ("auto", "workers"):
                raise ValueError(f'rollouts must be "auto" or "workers", not {rollouts!r}')
            if rollouts != "auto":
                self.rollouts = rollouts
            super(cls, self).__init__(*args, **kwargs)

        theirs = inspect.signature(replaces.__init__)
        added = inspect.signature(construct).parameters["rollouts"]
        signature = theirs.replace(parameters=[*theirs.parameters.values(), added])
        vars(construct)["__signature__"] = signature
        construct.__name__, construct.__qualname__ = "__init__", f"{cls.__name__}.__init__"
        cls.__init__ = construct  # type: ignore[method-assign]

    @property
    def rollout_route(self) -> str:
        """How the latest rollout was taken: `"lock step"` or `"workers"`. The log says why.

        Before the first, it is how one without a callback would be.
        """
        if latest := self._routes.latest.get("Rollouts"):
            return latest[0]
        if self.env is None:
            return "lock step"
        arguments = self.env, ConvertCallback(None), self.rollout_buffer, self.n_steps
        refresh = self._any_policy
        collection = Collection(self, *arguments, self._has_masks, refresh(), refresh)
        return workers.route_of(collection, layers_of(self.env))[0]

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        """Fill the buffer as SB3 does, and return whether training is to go on."""
        return self._collect_fused(env, callback, rollout_buffer, n_rollout_steps, None)

    def train(self) -> None:
        """Update the policy from the buffer, as SB3 does."""
        try:
            policy = self._policy_to_update()
            weights, theirs = policy.weights, self.policy.optimizer
            fused = policy, self._routes.optimizer("policy", theirs, weights, weights.parameters)
        except UnknownError as error:
            self._routes.note("Updates", "torch", str(error), is_slow=True)
            fused = None
        buffer = self.rollout_buffer
        if fused is None or not buffer.full:  # For that, SB3 has an error.
            is_stock = is_unchanged(super().train, self._classes[1].train)
            base = base_of_buffer(buffer.__class__)
            if is_stock and buffer.full and not changed_method(buffer, base, _SAMPLING):
                flatten(buffer)  # It takes less memory than SB3's way.
            with without_dynamo(self):
                super().train()
            return
        self._routes.note("Updates", "fused", "the policy and its optimiser are known")
        self._train_fused(*fused)

    def _train_fused(self, policy: FusedPolicy, optimizer: FusedOptimizer) -> None:
        raise NotImplementedError

    def _collect_fused(
        self, env: Any, callback: Any, buffer: Any, steps: int, use_masking: bool | None
    ) -> bool:
        routes, inherited = self._routes, super().collect_rollouts
        try:
            policy = routes.for_rollout(self, inherited)
        except UnknownError as error:
            routes.note("Rollouts", "lock step", str(error), is_slow=True)
            policy = None
        if policy is None:
            masking = [] if use_masking is None else [use_masking]
            return inherited(env, callback, buffer, steps, *masking)

        policy.weights.set_training(False)
        refresh = self._any_policy
        collection = Collection(self, env, callback, buffer, steps, use_masking, policy, refresh)
        collection.begin()
        route, reason = workers.route_of(collection, layers := layers_of(env))
        routes.note("Rollouts", route, reason)
        if route == "workers":
            goes_on = workers.collect(collection, layers)
        else:
            goes_on = collection.take(steps, faster_steps(layers))
        if goes_on:
            collection.end()
        return goes_on

    def _any_policy(self) -> TorchPolicy:
        return self._routes.policy_for_a_step(self.policy) or TorchPolicy(self.policy)

    def _policy_to_update(self) -> FusedPolicy:
        buffer = self.rollout_buffer
        require(buffer, base_of_buffer(buffer.__class__), *_SAMPLING)
        policy: FusedPolicy = self._routes.for_update(self, super().train)
        return policy

    def _require_fused_update(self) -> None:
        require_known(self.policy.optimizer, self._policy_to_update().weights.parameters)


class PPO(OnPolicy, stable_baselines3.PPO, replaces=stable_baselines3.PPO):
    """A faster version of SB3's PPO, with the same results up to rounding.

        from stepwell.sb3 import PPO

        PPO("MlpPolicy", "CartPole-v1", seed=0).learn(100_000)

    Its arguments, attributes, logs and files are SB3's, and with a seed so are its random numbers.
    Whatever it does not know, such as a CNN, takes SB3's own code: see `update_route`.

    With `rollouts="workers"`, the workers collect whole rollouts even if that changes the results.
    Callbacks then see each step after the environments have moved on, and `VecNormalize` updates
    its observation statistics only between rollouts.
    """

    __module__ = "stepwell.sb3"

    def _train_fused(self, policy: FusedPolicy, optimizer: FusedOptimizer) -> None:
        with Update(self, policy, optimizer, self.batch_size) as update:
            train_ppo(self, update, least_to_normalize=2)


class A2C(OnPolicy, stable_baselines3.A2C, replaces=stable_baselines3.A2C):
    """A faster version of SB3's A2C, with the same results up to rounding. See `PPO`."""

    __module__ = "stepwell.sb3"

    def _train_fused(self, policy: FusedPolicy, optimizer: FusedOptimizer) -> None:
        with Update(self, policy, optimizer, None) as update:
            train_a2c(self, update)
