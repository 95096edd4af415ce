"""Speed and memory, always as ratios within one run. See docs/benchmarks.md."""
