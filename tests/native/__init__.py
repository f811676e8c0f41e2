"""The C extension beside its twin. These need it to have been compiled."""
