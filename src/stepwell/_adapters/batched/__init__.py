"""Presents simulators that are already batched to Stable-Baselines3. No pool is involved."""
