"""Show that a candidate computes what the original does.

numerics, history  what each rule promises, and the record of a rewrite
alignment          which values of the two graphs must agree
pieces             run what lies between those values, and hold it to its class
whole              what only whole runs show: errors that add up, and the outputs as deployed
validator          all of that for one candidate, which ends in a `verdict`
deployment         the same checks with the candidate on another runtime
"""
