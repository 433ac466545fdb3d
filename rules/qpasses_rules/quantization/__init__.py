"""Rewrites of quantizers and their parameters, which several targets draw on."""
