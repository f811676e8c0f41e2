"""The commands `stepwell bench`, `tune`, `check` and `replay`. The library does not use them."""
