"""The experiments. Each `measure` runs on four CPU ranks, and returns plain data."""
