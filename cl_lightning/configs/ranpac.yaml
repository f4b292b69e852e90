# Overlay: RanPAC (arXiv 2307.02251) without adaptation, which is ridge regression on random features.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.RanPac}
