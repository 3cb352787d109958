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
rank_by: null
baseline: null
target: null
concurrency: auto
