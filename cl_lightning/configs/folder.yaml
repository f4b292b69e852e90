# Your own class folders, on the deep head: pass --data.root.
extends: [base/hdsd.yaml, deep_head.yaml]
data: {increment: null}
mechanisms:
  deep_head: {learn_held_out: true}
