# Nguyen et al., Figure 8: FedAdam on Stack Overflow, on the whole model and on its last layer.
extends: last_layer_cifar10.yaml
base: where_to_begin/stackoverflow
search:
  trials: 30
  # A choice, as in methods_text.yaml.
  space:
    client.lr: {log: [1e-6, 1e-1]}
    server.lr: {log: [1e-5, 1e-1]}
