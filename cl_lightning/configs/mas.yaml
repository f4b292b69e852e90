# Overlay for Vim: Memory Aware Synapses.
extends: seq.yaml
mechanisms:
  mas: {class_path: cl_lightning.callbacks.Mas}
