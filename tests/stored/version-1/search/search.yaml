trials: 3
space:
  client.lr:
    log:
    - 0.001
    - 1
  server.lr:
    log:
    - 0.1
    - 10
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
base:
- rounds: 4
  model.name: linear
  data.limit: 200
  partition.clients: 4
  server.cohort: 2
  checkpoint.every: 2
  checkpoint.keep: 1
  diagnostics.every: 2
  evaluation.every: 2
  evaluation.limit: 100
  evaluation.train_limit: 0
tune_on: {}
concurrency: 1
