# Overlay for Vim: plain fine-tuning, task after task. The other baselines build on it.
mechanisms: {inf_ssm: null, snapshot: true}  # the old model runs only when a method asks for it
