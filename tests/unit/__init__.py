"""Parts of the engine alone, without any process."""
