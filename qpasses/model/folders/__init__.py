"""A folder of graphs: what is in it, and how it is written whole or not at all."""
