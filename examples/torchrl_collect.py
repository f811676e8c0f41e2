"""TorchRL's `GymWrapper`. It resets finished environments itself, so autoreset is disabled."""

import argparse

from torchrl.envs import GymWrapper, check_env_specs, set_gym_backend

import stepwell

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=20_000)
args = parser.parse_args()

options = {"autoreset_mode": "Disabled"}
with set_gym_backend("gymnasium"), stepwell.make_vec("CartPole-v1", 8, "async", options) as envs:
    env = GymWrapper(envs, categorical_action_encoding=True)
    check_env_specs(env)
    data = env.rollout(args.steps // 8, break_when_any_done=False)

# CartPole ends when the pole passes 0.209 rad, which only a true last observation shows.
last = data["next", "observation"][data["next", "terminated"][..., 0]]
assert ((last[:, 2].abs() > 0.209) | (last[:, 0].abs() > 2.4)).all()
print(f"{data.numel()} steps, {len(last)} episodes")
