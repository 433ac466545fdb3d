"""Pair the values of two graphs. The nodes between paired values are a piece.

pairs      the alignment itself
numbering  values that are computed in one way need not be run
recorded   aligns our own rewrites, by what the editor recorded
guessed    aligns another tool's, by structure and numbers
packed     pairs values that hold only some rows of the original's
structure  what the shape of a graph says
trace      the original's values
"""
