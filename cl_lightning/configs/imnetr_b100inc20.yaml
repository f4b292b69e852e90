# HDSD on ImageNet-R: 100 classes, then 5 tasks of 20.
extends: base/imnetr.yaml
data: {base_classes: 100, increment: 20}
