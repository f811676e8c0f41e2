"""What all our subclasses of SB3's algorithms share."""

import inspect
import os
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Any, ClassVar, Self

from stable_baselines3.common.base_class import BaseAlgorithm

from stepwell._training.dynamo import without_dynamo
from stepwell._training.known import UnknownError, is_unchanged
from stepwell._training.resuming import run
from stepwell._training.routes import Routes
from stepwell._training.tensors import hold_memory


class Fused(BaseAlgorithm):
    """A mixin for one of SB3's algorithms, which comes before it among the bases of a class."""

    _classes: ClassVar[tuple[type, Any]]
    """Our class, and the library's that it replaces."""
    _fused_policy: ClassVar[type]
    """The class that reads a policy, given that and the number of cores."""

    def __init_subclass__(cls, replaces: Any = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if replaces is not None:
            cls._classes = cls, replaces
            cls.learn = _with_arguments_of(replaces.learn, Fused.learn)  # type: ignore[method-assign]

    @property
    def _routes(self) -> Routes:
        routes: Routes | None = vars(self).get("_routes")
        if not routes:
            routes = vars(self)["_routes"] = Routes(*self._classes, type(self)._fused_policy)
        return routes

    @property
    def update_route(self) -> str:
        """How the latest update was made: `"fused"`, or by `"torch"` in SB3's own `train`.

        Before the first, it is how that would be. The log says why.
        """
        if latest := self._routes.latest.get("Updates"):
            return latest[0]
        if inspect.unwrap(type(self).train) is not self._classes[0].train:  # type: ignore[attr-defined]
            return "torch"
        try:
            self._require_fused_update()
        except UnknownError:
            return "torch"
        return "fused"

    def learn(
        self,
        *args: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: float | None = None,
        **kwargs: Any,
    ) -> Self:
        """Train as SB3's `learn` does, with its arguments, and return the model.

        Args:
            checkpoint: A folder in which the run is saved, and from which the same call goes on
                with it. At SIGTERM it is saved too, and the process exits with status 143.
            checkpoint_every: The seconds between two saves. By default 600.
        """
        inherited = super().learn  # type: ignore[safe-super]
        if checkpoint is None:
            if checkpoint_every is not None:
                raise ValueError("checkpoint_every needs a folder: pass checkpoint too")
            with self._learning(args[1] if len(args) > 1 else kwargs.get("callback")):
                return inherited(*args, **kwargs)
        call = inspect.signature(inherited).bind(*args, **kwargs)
        run.learn(
            self, inherited, call, checkpoint, 600 if checkpoint_every is None else checkpoint_every
        )
        return self

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> Any:
        """Return the policy's actions for one observation or a batch, and `state`, as SB3 does."""
        actions = self._fused_actions(observation, deterministic)
        if actions is None:
            # As SB3 calls it, since a patch may not take the other arguments.
            given = {"state": state, "episode_start": episode_start}
            given = {name: it for name, it in given.items() if it is not None}
            return super().predict(observation, **given, deterministic=deterministic)
        return actions, state

    @wraps(BaseAlgorithm.get_parameters)
    def get_parameters(self, *args: Any, **kwargs: Any) -> Any:
        with without_dynamo():
            return super().get_parameters(*args, **kwargs)

    @wraps(BaseAlgorithm.set_parameters)
    def set_parameters(self, *args: Any, **kwargs: Any) -> Any:
        with without_dynamo():
            return super().set_parameters(*args, **kwargs)

    def _learning(self, callback: Any) -> AbstractContextManager[None]:
        """Return the context for a call of `learn` with this callback."""
        return nullcontext()

    def _require_fused_update(self) -> None:
        """Raise `UnknownError` if an update would take SB3's own code. Nothing is changed."""
        raise NotImplementedError

    def _fused_actions(self, observation: Any, deterministic: bool, *masks: Any) -> Any:
        """Return the actions that `predict` would, or `None` to leave that to SB3."""
        policy = self._policy_to_predict()
        return policy and policy.predict(observation, deterministic, *masks)

    def _policy_to_predict(self) -> Any:
        policy = self._routes.policy_for_a_step(self.policy)
        return policy if is_unchanged(super().predict, self._classes[1].predict) else None

    def _setup_model(self) -> None:
        with without_dynamo():
            super()._setup_model()  # type: ignore[safe-super]
        self._routes.memory = hold_memory(self.policy)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_routes", *run.REPLACED]


def _with_arguments_of(theirs: Any, ours: Any) -> Any:
    """Return our method, whose signature shows their arguments and then its own keywords."""

    @wraps(ours)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(*args, **kwargs)

    shown, own = inspect.signature(theirs), inspect.signature(ours).parameters.values()
    added = [it for it in own if it.kind is it.KEYWORD_ONLY]
    vars(method)["__signature__"] = shown.replace(parameters=[*shown.parameters.values(), *added])
    return method
