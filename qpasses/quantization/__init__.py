"""Choose a form for each layer, so that the model is as fast as its error budget allows.

problem      what a rules package states: the sites, their choices and what each costs
sampling     which samples calibrate, and which are held out
calibration  run the samples, and keep bounded statistics of the values that it asks for
probing      measure the error of each site alone
trials       measure that of whole plans, on held-out samples first
margin       how much to allow for the samples not yet seen
selection    the fastest plan for a given error, taking harm to add up
search       alternate selection and trials until a plan is within the budget
account      what the report says of the plan
"""
