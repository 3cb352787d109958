# Nguyen et al., Figures 5 and 7: on CIFAR-10, 30% of the cohort trains 1 to 5 epochs.
base: where_to_begin/cifar10
overrides: {heterogeneity: {fraction: 0.3, min_epochs: 1, max_epochs: 5}}
axes:
  method:
    SGD: {client.optimizer: sgd}
    Proximal: {client.optimizer: proximal}
    Nova: {client.optimizer: nova}
  server.optimizer: [sgd, momentum, adam]
  model.init: [random, pretrained]
seeds: [0, 1, 2]
# The paper tuned by Bayesian optimisation. The number of trials and the ranges are a choice.
search: {trials: 30}
