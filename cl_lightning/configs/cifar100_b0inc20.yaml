# HDSD on CIFAR-100: 5 tasks of 20 classes.
extends: base/cifar100.yaml
data: {base_classes: 0, increment: 20}
