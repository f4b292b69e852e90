# HDSD on ImageNet-R: 5 tasks of 40 classes.
extends: base/imnetr.yaml
data: {base_classes: 0, increment: 40}
