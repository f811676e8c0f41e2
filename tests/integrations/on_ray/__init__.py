"""The Ray backend. With STEPWELL_TEST_BACKEND=ray, the contract tests run on it too."""
