# Overlay for Vim: LwF-ABC, which distils A, B and C entry by entry.
extends: seq.yaml
mechanisms:
  lwf_abc: {class_path: cl_lightning.callbacks.LwfAbc}
