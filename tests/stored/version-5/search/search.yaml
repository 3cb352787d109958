trials: 3
space:
  client.lr:
    log:
    - 0.01
    - 1
without: []
start_with_base: true
start_with: []
confirm: 3
sampler: bayesian
seed: 0
seeds: null
objective:
  split: validation
  metric: null
  mode: null
  over: final
asha: true
asha_first_round: null
asha_factor: 2
default_ranges: current
base:
- rounds: 50
  data.source: digits
  partition.kind: iid
  partition.clients: 20
  model.name: mlp
  client.lr: 0.1
  client.batch_size: 10
  server.cohort: 5
  evaluation.every: 5
  diagnostics.every: 5
- rounds: 4
  model.name: linear
  partition.clients: 4
  server.cohort: 2
  evaluation.every: 2
  diagnostics.every: 2
  checkpoint.every: 2
  checkpoint.keep: 1
tune_on: {}
concurrency: auto
