# Overlay: score on a held-out 15 % of the training images, to choose settings without the test images.
data: {validation_share: 0.15}
