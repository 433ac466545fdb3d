"""Seeded random models, and the properties that optimizing any of them must have."""
