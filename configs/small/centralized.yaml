# challenges/centralized on the model and the data of small/fedavg, for 6 epochs.
base: fedavg.yaml
rounds: 6
algorithm: {name: centralized}
client: {momentum: 0.9, weight_decay: 1e-5, lr_milestones: [4, 5], lr_gamma: 0.33}
