# Nguyen et al., Figure 3: FedAdam on Stack Overflow, IID against non-IID.
extends: iid_cifar10.yaml
base: where_to_begin/stackoverflow
search:
  trials: 30
  # A choice, as in methods_text.yaml.
  space:
    client.lr: {log: [1e-6, 1e-1]}
    server.lr: {log: [1e-5, 1e-1]}
