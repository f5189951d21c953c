"""Speed and memory benchmarks against the best alternatives. docs/performance.md describes them."""
