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
axes:
  client.lr:
    '0.1':
      client.lr: 0.1
overrides: {}
seeds:
- 0
search: null
tune_on: {}
run_on: {}
target: null
concurrency: auto
