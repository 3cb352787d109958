# challenges/feddyn_carried for two cores: the grid on the tiny CNN, and its winner on that and on ResNet-11.
extends: challenges/feddyn_carried
base: small/feddyn
axes:
  model:
    CNN: {model.name: tiny_cnn}
    batch: {model.norm: batch}
    group: {model.norm: group}
tune_on: {model.name: tiny_cnn, partition.kind: iid}
