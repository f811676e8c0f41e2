"""General-purpose code for the engine and the adapters alike. It knows nothing of either."""
