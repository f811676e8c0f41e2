"""Stable-Baselines3's PPO and A2C, with their rollouts taken by `Pool.collect`."""
