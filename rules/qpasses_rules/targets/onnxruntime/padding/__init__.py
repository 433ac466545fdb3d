"""Skip the padding of a batch: pack the tokens that matter into one row, and compute those alone.

dependence  which values depend on which
subscripts  what each operator does to axes, in Einsum's notation
layouts     where the batch and the tokens lie in a value
attention   masked attention, the one place where tokens may meet
region      the nodes whose results nothing needs at a padded position
demand      which tokens are kept, worked out when the model runs
tokens      the way to the packed batch, to its rows and back
packing     the rewrite
narrowing   what `--skip-padding` changes in a model, so that the rewrite applies
"""
