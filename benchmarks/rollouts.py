"""`step_many` and `collect`, beside the limit, lock step and TorchRL's collector."""

import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import claims
import gymnasium
import numpy as np
from engine import Row
from timing import compare, workload_of

import stepwell
from stepwell import usable_cores
from stepwell._tools.bench.measure import Schedule, measure
from stepwell._tools.contenders import Contender, stepwell_contender
from stepwell._tools.stepper import Stepper

STEPS = 128
ROWS = [
    Row("CartPole-v1", 8, at_least=0.70, goal=0.90),
    Row("CartPole-v1", 64, at_least=0.72, goal=0.90),
    Row("HalfCheetah-v5", 32, at_least=0.84, goal=0.95),
    Row("mo-hopper-v5", 32, at_least=0.86, goal=0.97),
    Row("MiniGrid-DoorKey-8x8-v0", 32, at_least=0.88, goal=0.97),
]
WITH_A_NETWORK = {"CartPole-v1": 8, "HalfCheetah-v5": 32}
# What a process has freed so far puts glibc's malloc in one of these states. Each is pinned here,
# in a process of its own. Batches come from the heap in both.
MALLOC_STATES = {
    state: f"glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={kept}"
    for state, kept in {"returns freed memory": 1 << 20, "keeps it": 1 << 30}.items()
}


def build_step_many(workload, **options):
    options |= {"autoreset_mode": "SameStep", "vector_rewards": workload.vector_rewards}
    pool = stepwell.Pool(workload.env_fns, **options)
    pool.reset()
    batches = workload.action_batches
    blocks = [np.array(batches[at : at + STEPS]) for at in range(0, len(batches), STEPS)]
    return Stepper(pool.step_many, pool.close, blocks, STEPS * workload.num_envs)


def step_many(args):
    contenders, lines = [Contender("step_many", [build_step_many], True), stepwell_contender()], []
    for row in ROWS:
        workload = workload_of(row.env_id, row.num_envs)
        schedule = Schedule(rounds=args.rounds, turn_seconds=0.2)
        many, single = measure(workload, contenders, schedule).results
        targets = f"floor {row.at_least}, goal {row.goal}"
        lines.append(f"{row} {many.share:.2f} ({targets}; `step` {single.share:.2f})")
    return f"Shares of the limit, {STEPS} steps a call:\n  " + "\n  ".join(lines)


def network(env_id):
    """The actor that every collector runs: two hidden layers of 64, with tanh."""
    from torch import nn

    with gymnasium.make(env_id) as env:
        (inputs,), space = env.observation_space.shape, env.action_space
    outputs = space.shape[0] if space.shape else int(space.n)
    hidden = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(64, outputs)), not space.shape


def torch_policy(actor, is_discrete, obs, env_ids, episode_start):
    """Samples from torch's own distributions, and keeps log-probabilities, as the peers do."""
    import torch
    from torch.distributions import Categorical, Normal

    with torch.no_grad():
        output = actor(torch.as_tensor(obs, dtype=torch.float32))
        distribution = Categorical(logits=output) if is_discrete else Normal(output, 1.0)
        actions = distribution.sample()
        return stepwell.PolicyOutput(actions, {"log_prob": distribution.log_prob(actions)})


def pool_for(env_id, count, **options):
    pool = stepwell.Pool([partial(gymnasium.make, env_id)] * count, **options)
    pool.reset()
    return pool


def rate(collect):
    """Transitions a second, where `collect` returns how many it took."""
    start, transitions = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < 0.3:
        transitions += collect()
    return transitions / elapsed


def collecting(pool, policy):
    return lambda: pool.collect(policy, STEPS).rewards.size


def torchrl_collector(env_id, count, actor, is_discrete):
    """A process for each core, each with its share of the environments and a copy of the actor."""
    import torch
    from tensordict.nn import InteractionType, TensorDictModule
    from torchrl import collectors, envs
    from torchrl.modules import ProbabilisticActor

    def make():
        own = count // usable_cores()
        vector = gymnasium.make_vec(env_id, own, "sync", {"autoreset_mode": "SameStep"})
        return envs.GymWrapper(vector, categorical_action_encoding=True)

    key = "logits" if is_discrete else "loc"
    module = TensorDictModule(lambda obs: actor(obs.float()), ["observation"], [key])
    policy = ProbabilisticActor(
        module,
        [key],
        distribution_class=torch.distributions.Categorical
        if is_discrete
        else torch.distributions.Normal,
        distribution_kwargs={} if is_discrete else {"scale": 1.0},
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )
    return collectors.MultiSyncCollector(
        [make] * usable_cores(),
        policy_factory=lambda: policy,
        frames_per_batch=STEPS * count,
        total_frames=-1,
    )


def torchrl(args):
    lines = []
    for env_id, count in WITH_A_NETWORK.items():
        actor = network(env_id)
        collector = torchrl_collector(env_id, count, *actor)
        batches = iter(collector)
        with pool_for(env_id, count, autoreset_mode="SameStep") as pool:
            ours = partial(rate, collecting(pool, partial(torch_policy, *actor)))
            theirs = partial(rate, lambda batches=batches: next(batches).numel())
            lines.append(f"{env_id} x{count} {compare(ours, theirs, rounds=args.rounds):.2f}")
        collector.shutdown()
    return f"`collect` with torch in the workers, over MultiSyncCollector: {'; '.join(lines)}."


class FreeImages(gymnasium.Env):
    """Costs nothing, and observes four frames of Atari's size."""

    observation_space = gymnasium.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)
    IMAGE = np.ones(observation_space.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.IMAGE, {}

    def step(self, action):
        return self.IMAGE, 0.0, False, False, {}


def images(args):
    lines = []
    for state, settings in MALLOC_STATES.items():
        variables = {**os.environ, "GLIBC_TUNABLES": settings}
        code = f"import rollouts; print(f'{{rollouts.images_ratio({args.rounds}):.2f}}')"
        command = [sys.executable, "-c", code]
        ratio = subprocess.check_output(
            command, cwd=Path(__file__).parent, env=variables, text=True
        )
        lines.append(f"{ratio.strip()} where malloc {state}")
    return (
        f"`step_many` of 16 free environments of 4x84x84, over a loop of `step` that keeps the "
        f"images: {'; '.join(lines)} (floor 1.0, goal 1.5)."
    )


def images_ratio(rounds):
    def looked_at(frames):
        """Reads a byte of every page, so that any cost of mapping it counts."""
        return sum(len(frame) for frame in frames if frame.reshape(-1)[::4096].all())

    actions = np.zeros((STEPS, 16), int)
    with stepwell.Pool([FreeImages] * 16) as pool:
        pool.reset()
        many = partial(rate, lambda: looked_at(pool.step_many(actions).obs))
        loop = partial(rate, lambda: looked_at([pool.step(it).obs for it in actions]))
        return compare(many, loop, rounds=rounds)


def under_failure_policies(args):
    def many(pool):
        return partial(rate, lambda: pool.step_many(actions).rewards.size)

    def collected(pool):
        return partial(rate, lambda: pool.collect(leaning, STEPS).rewards.size)

    def leaning(obs, env_ids, episode_start):
        return stepwell.PolicyOutput((obs[:, 2] > 0).astype(int), {"angle": obs[:, 2]})

    actions, lines = np.random.default_rng(0).integers(2, size=(STEPS, 8)), []
    for policy in "restart", "replay":
        with (
            pool_for("CartPole-v1", 8, autoreset_mode="SameStep") as plain,
            pool_for("CartPole-v1", 8, autoreset_mode="SameStep", on_failure=policy) as pool,
        ):
            for name, way in ("step_many", many), ("collect", collected):
                ratio = compare(way(pool), way(plain), rounds=args.rounds)
                lines.append(f'`{name}` under "{policy}" {ratio:.2f}')
    return f'On CartPole x8, over "raise": {"; ".join(lines)} (floor 0.85, goal 0.95).'


class Uneven(gymnasium.Env):
    """Its steps sleep for times that are exponentially distributed, with a mean of `MEAN`."""

    MEAN = 0.005
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        time.sleep(self.np_random.exponential(self.MEAN))
        return 0, 0.0, False, False, {}


def uneven_workers(args):
    def echo(obs, env_ids, episode_start):
        return obs

    def lock_step():
        return len(pool.step(np.zeros(32, int)))

    with stepwell.Pool([Uneven] * 32, workers=32) as pool:
        pool.reset(seed=0)
        ideal, rollouts = 32 / Uneven.MEAN, partial(rate, collecting(pool, echo))
        in_caller = partial(rate, lambda: pool.collect(echo, STEPS, policy_in="caller").valid.size)
        shares = [
            compare(own, lambda: ideal, rounds=args.rounds)
            for own in (rollouts, in_caller, partial(rate, lock_step))
        ]
        gain = compare(rollouts, partial(rate, lock_step), rounds=args.rounds)
    return (
        f"32 workers reach {shares[0]:.2f} of the ideal rate in rollouts, {shares[1]:.2f} with the "
        f"policy in the caller, and {shares[2]:.2f} in lock step. That is {gain:.1f} times."
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    claims.run(
        __doc__, step_many, images, under_failure_policies, torchrl, uneven_workers, rounds=21
    )
