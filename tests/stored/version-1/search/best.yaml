seed: 0
rounds: 4
task: classification
data:
  source: digits
  input: null
  label: null
  client: null
  test: 0.2
  validation: 0.0
  holdout: examples
  limit: 200
  seed: 0
  normalize: true
  augment: false
partition:
  kind: iid
  clients: 4
  test_clients: null
  seed: null
model:
  name: linear
  init: random
  trainable: all
algorithm:
  name: fedopt
client:
  optimizer: sgd
  lr: 0.07879887086098325
  epochs: 1
  steps: null
  batch_size: 32
  momentum: 0.0
  weight_decay: 0.0
  clip: null
  lr_decay: 1.0
  lr_milestones: []
heterogeneity:
  fraction: 0.0
server:
  optimizer: sgd
  lr: 7.419719784367436
  cohort: 2
  weighting: examples
evaluation:
  every: 2
  limit: 100
  train_limit: 0
  batch_size: 256
diagnostics:
  every: 2
  distance: true
checkpoint:
  every: 2
  keep: 1
resources:
  workers: auto
  gpus_per_worker: auto
  threads: auto
  path: auto
  group_examples: auto
  group_clients: auto
  deterministic: false
  data_memory_mb: 2048
