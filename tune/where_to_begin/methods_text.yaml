# Nguyen et al., Figures 1, 2 and 6: seven methods on Stack Overflow.
extends: methods_cifar10.yaml
base: where_to_begin/stackoverflow
axes:
  method:
    SGD + SGD: {client.optimizer: sgd, server.optimizer: sgd}
    SGD + momentum: {client.optimizer: sgd, server.optimizer: momentum}
    SGD + Adam: {client.optimizer: sgd, server.optimizer: adam}
    Proximal + SGD: {client.optimizer: proximal, server.optimizer: sgd}
    Proximal + momentum: {client.optimizer: proximal, server.optimizer: momentum}
    Proximal + Adam: {client.optimizer: proximal, server.optimizer: adam}
    GD + Adam: {client.optimizer: gd, server.optimizer: adam}
search:
  trials: 30
  # A choice. The client's range is lower than the default, to hold the rate of the paper's example config.
  space:
    client.lr: {log: [1e-6, 1e-1]}
    client.mu: {log: [1e-3, 1]}
    server.lr: {log: [1e-5, 3]}
