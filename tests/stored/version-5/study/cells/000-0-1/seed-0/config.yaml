seed: 0
rounds: 4
task: classification
data:
  source: digits
  input: image
  label: label
  classes: null
  client: null
  kind: null
  channels: null
  test: 0.2
  validation: 0.0
  public: 0.0
  holdout: examples
  stratify: false
  test_clients: []
  drop_unseen_clients: false
  limit: null
  max_clients: null
  seed: 0
  normalize: true
  augment: false
  resize: null
  shape: null
  mean: null
  std: null
  exclude: []
  categorical: []
  categories: {}
  missing: null
  delimiter: null
  quotes: null
  sheet: null
  decimal: null
  header: null
  encoding: null
  users: null
  variant: null
partition:
  kind: iid
  clients: 4
  rotation: null
  feature_noise: null
  label_noise: null
  test_clients: null
  seed: null
model:
  name: linear
  init: random
  trainable: all
  lora: null
algorithm:
  name: fedopt
client:
  optimizer: sgd
  lr: 0.1
  epochs: 1
  steps: null
  batch_size: 10
  micro_batch_size: null
  momentum: 0.0
  weight_decay: 0.0
  clip: null
  lr_decay: 1.0
  lr_milestones: []
  class_weights: null
heterogeneity:
  fraction: 0.0
server:
  optimizer: sgd
  lr: 1.0
  cohort: 2
  weighting: examples
evaluation:
  every: 2
  limit: null
  train_limit: 1000
  batch_size: 256
  metrics: []
  finetune: null
stopping:
  metric: null
  patience: null
  target: null
  seconds: null
diagnostics:
  every: 2
  distance: true
checkpoint:
  every: 2
  keep: 1
logging:
  tensorboard: false
  mlflow: null
  wandb: null
resources:
  workers: 0
  timeout: auto
  gpus_per_worker: 0.0
  threads: 1
  path: compiled
  precision: float32
  group_examples: 3072
  group_clients: 128
  group_memory_mb: 4096
  fan_in: 0
  deterministic: false
  data_memory_mb: 2048
secure: null
attack: null
