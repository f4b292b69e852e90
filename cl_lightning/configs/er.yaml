# Overlay for Vim: Experience Replay, with exemplars.
extends: seq.yaml
mechanisms:
  er: {class_path: cl_lightning.callbacks.Er}
