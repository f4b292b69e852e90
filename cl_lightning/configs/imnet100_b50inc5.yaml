# HDSD on ImageNet-100: 50 classes, then 10 tasks of 5.
extends: base/imnet100.yaml
data: {base_classes: 50, increment: 5}
