"""What a decoder repeats for every token: its head, its rotations and its reads of the cache."""
