"""Quicker forms of the float operators between integer layers."""
