# Cagnasso et al., Table II and Figure 9: the centralised grid, and FedAvg with its winner.
base: challenges/fedavg
axes:
  method:
    centralised: {algorithm.name: centralized, client: {batch_size: 128, lr_milestones: [20, 30, 40], lr_gamma: 0.33}}
    FedAvg, iid: {}
    FedAvg, shards: {partition.kind: shards}
    FedAvg, unbalanced_shards: {partition.kind: unbalanced_shards}
seeds: [0, 128, 479]
# Every cell has the same trials, so the grid runs once.
tune_on: {algorithm.name: centralized, rounds: 20, client: {batch_size: 128, lr_milestones: []}}
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [1e-2, 1e-3]}
    client.weight_decay: {choice: [1e-4, 1e-5, 0]}
    client.momentum: {choice: [0.5, 0.7, 0.9]}
