"""Exact rewrites of quantizers and their parameters, for any target that wants them."""
