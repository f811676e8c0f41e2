"""Real trainers and simulators. Each module is skipped where its library is not installed."""
