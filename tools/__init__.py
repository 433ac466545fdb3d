"""Benchmarks and generators. Run each as `python -m tools.NAME`."""
