# challenges/feddyn at the size of small/fedavg.
base: fedavg.yaml
algorithm: {name: feddyn, alpha: 0.01}
client: {lr: 0.1, momentum: 0, weight_decay: 1e-3, clip: 10, epochs: 5}
