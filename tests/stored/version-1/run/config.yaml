seed: 0
rounds: 4
task: classification
data:
  source: digits
  input: image
  label: label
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
  lr: 0.05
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
  optimizer: adam
  lr: 0.01
  cohort: 2
  weighting: examples
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-08
  bias_correction: true
  initial_accumulator: 0.0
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
  workers: 0
  gpus_per_worker: 0.0
  threads: 1
  path: low_rank
  group_examples: 1536
  group_clients: 128
  deterministic: false
  data_memory_mb: 2048
