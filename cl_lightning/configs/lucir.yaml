# Overlay for Vim: LUCIR, with exemplars.
extends: seq.yaml
mechanisms:
  lucir: {class_path: cl_lightning.callbacks.Lucir}
