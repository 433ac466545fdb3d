"""Run each piece on the original's values, so that an error never outlives the piece that made it.

checker                 goes through the pieces, and collects `findings`
judge, nudging          hold one piece to its class
fuzzing, sizes, tables  the values, sizes and rows at which a piece changes its behaviour
bodies, visits          open up an If, Loop or Scan
region                  saves the evidence of a failure
"""
