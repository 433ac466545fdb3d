"""Types, symbolic shapes and the contents of shape tensors, inferred one node at a time."""
