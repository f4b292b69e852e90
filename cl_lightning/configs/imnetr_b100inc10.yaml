# HDSD on ImageNet-R: 100 classes, then 10 tasks of 10.
extends: base/imnetr.yaml
data: {base_classes: 100, increment: 10}
