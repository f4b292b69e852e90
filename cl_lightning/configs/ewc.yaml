# Overlay for Vim: Elastic Weight Consolidation.
extends: seq.yaml
mechanisms:
  ewc: {class_path: cl_lightning.callbacks.Ewc}
