"""Pair the values of two graphs. The nodes between paired values are a piece.

pairs      the alignment itself
match      how one value stands for another: on a `grid`, after a `rescaling`, in other layouts
numbering  values that are computed in one way need not be run

The aligners:
recorded   our own rewrites, by what the editor recorded
guessed    another tool's, by structure and by numbers that agree
nearest    a lossy model, by the numbers that are nearest
elsewhere  a graph with itself, on another runtime

packed     pairs values that hold only some rows of the original's
structure  what the shape of a graph says, and `layers` where each layer ends
trace      the original's values, as far as they are needed; `values` keeps them all
"""
