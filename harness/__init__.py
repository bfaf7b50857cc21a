"""Real servers and projects on disk, shared by the tests and the benchmarks."""
