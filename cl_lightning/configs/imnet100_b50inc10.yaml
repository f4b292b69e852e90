# HDSD on ImageNet-100: 50 classes, then 5 tasks of 10.
extends: base/imnet100.yaml
data: {base_classes: 50, increment: 10}
