# Overlay: PROOF, which fuses projections of CLIP's features by attention. It keeps 2,000 exemplars.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.Proof}
