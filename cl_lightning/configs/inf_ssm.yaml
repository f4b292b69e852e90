# Overlay for Vim: Inf-SSM on top of a baseline, with the experiment's own distance and weight.
mechanisms: {inf_ssm: true}
