# Overlay: SimpleCIL (arXiv 2303.07338), the nearest class mean by cosine.
extends: base/frozen.yaml
model:
  head: {class_path: cl_lightning.heads.SimpleCil}
