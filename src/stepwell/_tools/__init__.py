"""The commands `stepwell run`, `bench`, `tune`, `check` and `replay`. The engine uses none."""
