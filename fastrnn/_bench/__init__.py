"""Timing beside the peers, for `fastrnn bench` and the benchmark suite."""
