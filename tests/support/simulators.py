"""Environments on real simulators that keep state for a whole process."""

import gymnasium as gym
import numpy as np


class Ball(gym.Env):
    """Drops a ball in PyBullet's default client, as its quick-start guide does."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Discrete(1)

    def __init__(self, height):
        import pybullet

        self.height = height
        pybullet.connect(pybullet.DIRECT)

    def reset(self, *, seed=None, options=None):
        import pybullet

        pybullet.resetSimulation()
        pybullet.setGravity(0, 0, -9.8)
        shape = pybullet.createCollisionShape(pybullet.GEOM_SPHERE)
        self.ball = pybullet.createMultiBody(1, shape, basePosition=[0, 0, self.height])
        return np.array([self.height], float), {}

    def step(self, action):
        import pybullet

        pybullet.stepSimulation()
        return (
            np.array(pybullet.getBasePositionAndOrientation(self.ball)[0][2:]),
            0,
            False,
            False,
            {},
        )


class LateBall(Ball):
    """Imports PyBullet and connects only in its first reset."""

    def __init__(self, height):
        self.height = height

    def reset(self, *, seed=None, options=None):
        super().__init__(self.height)
        return super().reset()


class BallWithClient(gym.Env):
    """Has a client of its own, as panda-gym's environments do."""

    observation_space, action_space = Ball.observation_space, Ball.action_space

    def __init__(self, height):
        import pybullet
        from pybullet_utils.bullet_client import BulletClient

        self.world = world = BulletClient(pybullet.DIRECT)
        world.setGravity(0, 0, -9.8)
        shape = world.createCollisionShape(pybullet.GEOM_SPHERE)
        self.ball = world.createMultiBody(1, shape, basePosition=[0, 0, height])

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        self.world.stepSimulation()
        return (
            np.array(self.world.getBasePositionAndOrientation(self.ball)[0][2:]),
            0,
            False,
            False,
            {},
        )


class BallWithId(gym.Env):
    """Names its client in every call."""

    observation_space, action_space = Ball.observation_space, Ball.action_space

    def __init__(self, height):
        import pybullet

        self.client = client = pybullet.connect(pybullet.DIRECT)
        pybullet.setGravity(0, 0, -9.8, physicsClientId=client)
        shape = pybullet.createCollisionShape(pybullet.GEOM_SPHERE, physicsClientId=client)
        self.ball = pybullet.createMultiBody(1, shape, -1, [0, 0, height], physicsClientId=client)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        import pybullet

        pybullet.stepSimulation(physicsClientId=self.client)
        position, _ = pybullet.getBasePositionAndOrientation(self.ball, physicsClientId=self.client)
        return np.array(position[2:]), 0, False, False, {}


def pixels(env_id):
    env = gym.make(env_id, render_mode="rgb_array", width=48, height=48)
    env.reset(seed=0)
    env.render()  # The first frame fixes where the camera looks.
    return gym.wrappers.AddRenderObservation(env)


def airstriker():
    """The one game that stable-retro comes with."""
    import stable_retro

    return stable_retro.make("Airstriker-Genesis-v0", render_mode="rgb_array")
