"""Makes a script's models and vector environments under `stepwell run`. See `_stepwell_run`."""
