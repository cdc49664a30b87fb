"""Load generation and statistics for benchmarks. The entry point is `commands.benchmark`."""
