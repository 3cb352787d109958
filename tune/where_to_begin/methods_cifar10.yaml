# Nguyen et al., Figures 1, 2, 4 and 6: the twelve methods on CIFAR-10, with diagnostics.
base: where_to_begin/cifar10
axes:
  method:
    SGD + SGD: {client.optimizer: sgd, server.optimizer: sgd}
    SGD + momentum: {client.optimizer: sgd, server.optimizer: momentum}
    SGD + Adam: {client.optimizer: sgd, server.optimizer: adam}
    Proximal + SGD: {client.optimizer: proximal, server.optimizer: sgd}
    Proximal + momentum: {client.optimizer: proximal, server.optimizer: momentum}
    Proximal + Adam: {client.optimizer: proximal, server.optimizer: adam}
    Nova + SGD: {client.optimizer: nova, server.optimizer: sgd}
    Nova + momentum: {client.optimizer: nova, server.optimizer: momentum}
    Nova + Adam: {client.optimizer: nova, server.optimizer: adam}
    GD + SGD: {client.optimizer: gd, server.optimizer: sgd}
    GD + momentum: {client.optimizer: gd, server.optimizer: momentum}
    GD + Adam: {client.optimizer: gd, server.optimizer: adam}
  model.init: [random, pretrained]
seeds: [0, 1, 2]
# The paper tuned by Bayesian optimisation. The number of trials and the ranges are a choice.
search: {trials: 30}
