# challenges/centralized_winner for two cores.
extends: challenges/centralized_winner
base: small/fedavg
axes:
  method:
    centralised: {algorithm.name: centralized, rounds: 6, client: {lr_milestones: [4, 5], lr_gamma: 0.33}}
    FedAvg, iid: {}
    FedAvg, shards: {partition.kind: shards}
    FedAvg, unbalanced_shards: {partition.kind: unbalanced_shards}
tune_on: {algorithm.name: centralized, rounds: 3, client.lr_milestones: []}
