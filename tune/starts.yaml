# ResNet-18 on CIFAR-10 from random and from ImageNet weights, each tuned. Small enough for a laptop.
base:
  rounds: 6
  data: {source: cifar10, limit: 3200}
  partition: {kind: dirichlet, alpha: 0.5, clients: 25}
  model: {name: resnet18}
  client: {batch_size: 32}
  server: {cohort: 5}
  evaluation: {every: 0, limit: 1000, train_limit: 0}
  diagnostics: {every: 0}
axes:
  model.init: [random, pretrained]
seeds: 1
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [0.01, 0.04, 0.16]}
