"""Inputs that mean something, read off the graph."""
