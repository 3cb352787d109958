# Cagnasso et al., Tables V and VI: FedDyn's grid on the CNN, and its winner on the CNN and on ResNet-50.
base: challenges/feddyn
axes:
  model:
    CNN: {model.name: feddyn_cnn}
    batch: {model.norm: batch}
    group: {model.norm: group}
  partition.kind: [iid, shards, unbalanced_shards]
seeds: [0, 128, 479]
# Every cell has the same trials, so the grid runs once. The paper does not say on which partition; IID is a choice.
tune_on: {model.name: feddyn_cnn, partition.kind: iid}
search:
  sampler: grid
  asha: false
  space:
    algorithm.alpha: {choice: [0.1, 1e-2, 1e-3]}
    client.lr: {choice: [0.1, 1e-2]}
    client.weight_decay: {choice: [5e-3, 1e-3, 5e-4]}
    client.momentum: {choice: [0, 0.5, 0.9]}
