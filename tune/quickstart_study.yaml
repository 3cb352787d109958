# Four tuned methods on digits, with IID and with label-skewed clients.
base:
  - quickstart
  - {rounds: 18, evaluation: {every: 2}, diagnostics: {every: 2}}
axes:
  method:
    FedAvg: {}
    FedAdam: {server.optimizer: adam}
    FedDyn: {algorithm.name: feddyn}
    SCAFFOLD: {algorithm.name: scaffold}
  partition:
    IID: {}
    Dirichlet 0.1: {partition.kind: dirichlet, partition.alpha: 0.1}
seeds: 3
search: {trials: 20}
