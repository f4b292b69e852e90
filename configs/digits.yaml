# HDSD on scikit-learn's digits: 5 tasks of 2 classes, in about a minute and with no data download.
extends: base/hdsd.yaml
data: {benchmark: digits, increment: 2, batch_size: 32}
model:
  prompt: "a photo of the digit {name}."
  encoder: {image_size: 48}  # the pictures have 8 x 8 pixels, so 224 would be 20 times the work for nothing
