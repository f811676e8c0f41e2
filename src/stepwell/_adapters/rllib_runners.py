"""Puts the env runners of RLlib's new API stack on a pool."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Unpack, cast

from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import DictInfoToList
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.vector.vector_multi_agent_env import VectorMultiAgentEnv

from stepwell import Pool, PoolOptions, usable_cores
from stepwell._adapters.env_proxy import OpaqueEnvProxy
from stepwell._adapters.fixed_options import for_trainer
from stepwell._adapters.gymnasium import AsyncVectorEnv
from stepwell.adapting import EnvFactory, resolve

_CONFIG_NAMES = ("config", "env_config", "cfg", "env_cfg", "ctx", "env_ctx", "env_context")


def configure(config: Any, env_fn: Callable[..., Any], **options: Unpack[PoolOptions]) -> Any:
    """Make each of RLlib's env runners step its `num_envs_per_env_runner` in a pool.

    For a multi-agent environment, call `config.multi_agent(...)` first.

        config = PPOConfig().environment("CartPole-v1").env_runners(num_envs_per_env_runner=16)
        config = stepwell.rllib.configure(config, lambda: gymnasium.make("CartPole-v1"))

    Args:
        config: An `AlgorithmConfig`, which is changed and returned.
        env_fn: Builds one environment: Gymnasium's, PettingZoo's or RLlib's own. If it has a
            required argument, or one named like `config` or `env_config`, that gets the runner's
            `env_config`, as an `EnvContext`.
        **options: See `PoolOptions`. By default the runners share the cores between them.
    """
    fixed = for_trainer(options, "RLlib", AutoresetMode.NEXT_STEP)
    resolve(fixed)  # A mistake should not wait to be found in an actor.
    if not callable(env_fn):
        raise TypeError(f"env_fn must be a function that builds an environment, not {env_fn!r}")
    if not config.enable_env_runner_and_connector_v2:
        raise ValueError("configure is for the new API stack; with the old one, use PoolBaseEnv")
    _with_config(env_fn, config.env_config)
    base = config.env_runner_cls
    if base is None or issubclass(base, _OnPool):
        base = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
    runner = type("StepwellEnvRunner", (_OnPool, base), {"recipe": (env_fn, fixed)})
    return config.env_runners(env_runner_cls=runner)


class _OnPool:
    """A mixin for env runners that builds their vector environment on a pool.

    It overrides `make_env`, as RLlib has no hook for a multi-agent vector environment.
    """

    recipe: tuple[Callable[..., Any], dict[str, Any]]
    config: Any
    env: Any

    def make_env(self: Any) -> None:
        if self.env is not None:
            self.env.close()
        config, (env_fn, options) = self.config, self.recipe
        self.num_envs = config.num_envs_per_env_runner
        runners = max(config.num_env_runners, 1)
        cores = max(usable_cores() // runners, int(config.num_cpus_per_env_runner), 1)
        context = config.env_config
        if not isinstance(context, EnvContext):
            context = EnvContext(
                context,
                self.worker_index,
                remote=config.remote_worker_envs,
                num_workers=config.num_env_runners,
            )
        env_fn = _with_config(env_fn, context)
        env_fns, options = [env_fn] * self.num_envs, {"workers": cores, **options}
        # Runners' seeds differ by one, and so would their environments': spread them out.
        stride = self.num_envs if runners > 1 else 1
        if isinstance(self, MultiAgentEnvRunner):
            self.env = _MultiAgent(Pool(env_fns, **options), stride)
        else:
            self.env = DictInfoToList(_SingleAgent(env_fns, stride, **options))
        self._needs_initial_reset = True
        make_callback(
            "on_environment_created",
            callbacks_objects=self._callbacks,
            callbacks_functions=config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": self.env.unwrapped,
                "env_context": context,
            },
        )


def _with_config(env_fn: Callable[..., Any], context: Any) -> EnvFactory:
    """Bind `context` to the parameter of `env_fn` that is meant for it, if there is one."""
    try:
        parameters = list(inspect.signature(env_fn).parameters.values())
    except ValueError:  # A compiled class may have no signature.
        parameters = []
    named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    required = [it for it in named if it.default is it.empty]
    bound = env_fn.keywords if isinstance(env_fn, partial) else {}
    optional = [
        it
        for it in named
        # An empty config does not replace a default that holds settings.
        if it.name in _CONFIG_NAMES and it.name not in bound and (context or it.default is None)
    ]
    for parameter in required or optional:
        if parameter.kind is parameter.POSITIONAL_ONLY:
            return partial(env_fn, context)
        return partial(env_fn, **{parameter.name: context})
    if context:
        raise TypeError(
            f"env_config can't reach the environments, as {env_fn!r} has no parameter for it. "
            "Give stepwell.rllib.configure a function that takes `config`, or no env_config"
        )
    return env_fn


class _SingleAgent(AsyncVectorEnv):
    """A single-agent runner's vector environment. Seeds are multiplied by `stride`."""

    _other_kind = "call config.multi_agent(...) before stepwell.rllib.configure"

    def __init__(self, env_fns: list[EnvFactory], stride: int, **options: Any) -> None:
        super().__init__(env_fns, **options)
        self._stride = stride

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return super().reset(seed=seed and seed * self._stride, options=options)


class _SubEnv(OpaqueEnvProxy):
    """A proxy that answers what RLlib asks on every step without calling a worker."""

    @cached_property
    def possible_agents(self) -> list[Any]:
        return list(self._remote_ref.pool.possible_agents or ())

    def get_observation_space(self, agent: Any) -> Space[Any]:
        return self._remote_ref.pool.single_observation_space[agent]  # type: ignore[index,no-any-return]

    def get_action_space(self, agent: Any) -> Space[Any]:
        return self._remote_ref.pool.single_action_space[agent]  # type: ignore[index,no-any-return]


class _MultiAgent(VectorMultiAgentEnv):  # type: ignore[misc]
    """A multi-agent runner's vector environment. Seeds are multiplied by `stride`."""

    def __init__(self, pool: Pool, stride: int) -> None:
        self.pool, self._stride = pool, stride
        if not pool.possible_agents:
            pool.close()
            raise ValueError("a multi-agent config needs an environment with possible_agents")
        self.num_envs = pool.num_envs
        self.envs = [_SubEnv(pool, env_id) for env_id in range(pool.num_envs)]
        self.metadata = {**pool.metadata, "autoreset_mode": "next_step"}
        self.render_mode = pool.render_mode
        self.single_observation_space = cast(Dict, pool.single_observation_space)
        self.single_action_space = cast(Dict, pool.single_action_space)
        self.single_observation_spaces = dict(self.single_observation_space)
        self.single_action_spaces = dict(self.single_action_space)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Any]:
        batch: Any = self.pool.reset(seed=seed and seed * self._stride, options=options)
        results = list(batch.by_env())
        return [each.obs for each in results], [_agents_infos(each) for each in results]

    def step(self, actions: Any) -> tuple[Any, ...]:
        batch: Any = self.pool.step(list(actions))
        results = list(batch.by_env())
        for row, result in enumerate(results):
            result.terminated["__all__"] = bool(batch.per_env.terminated[row])
            result.truncated["__all__"] = bool(batch.per_env.truncated[row])
        *columns, _ = map(list, zip(*results, strict=True))
        return *columns, [_agents_infos(each) for each in results]

    def render(self) -> tuple[Any, ...]:
        return self.pool.render()

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.pool.call(name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def close_extras(self, **_: Any) -> None:
        self.pool.close()


def _agents_infos(result: Any) -> dict[Any, Any]:
    """Return infos by agent, with the pool's own keys copied into each agent's.

    RLlib would take any other key for an agent.
    """
    own = {key: result.infos[key] for key in ("episode", "env_failure") if key in result.infos}
    return {key: {**info, **own} for key, info in result.infos.items() if key not in own}
