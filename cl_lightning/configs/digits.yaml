# HDSD on scikit-learn's digits: 5 tasks of 2 classes, in about a minute and with no data download.
extends: base/hdsd.yaml
data: {benchmark: digits, increment: 2, batch_size: 32}
model:
  encoder: {image_size: 64}  # the pictures have 8 x 8 pixels, and 224 would take twelve times as long
  prompt: digit {name}
  lr: 0.003  # a task has few steps, so they are larger and slow down later
  epochs: 30
  milestones: [20, 26]
mechanisms:
  replay: {samples: 1000}
