# Overlay for Vim: Synaptic Intelligence.
extends: seq.yaml
mechanisms:
  si: {class_path: cl_lightning.callbacks.Si}
