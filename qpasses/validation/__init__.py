"""Show that a candidate computes what the original does: a plan, one checker, a verdict.

plan         pairs of values that must agree, each with the piece of the candidate that computes it
recorded     the plan for our own rewrites, from what the editor recorded
guessing     the plan for another tool's model, from structure and numbers
checker      runs each piece on the original's values, from `trace`, and on `live` ones
judging      holds a piece to its class, by `difference`, `sensitivity` and the `tolerances`
whole        what only whole runs show: errors that add up, and the outputs as deployed
handover     a candidate's outputs, kept for the rewrite whose original it becomes
"""
