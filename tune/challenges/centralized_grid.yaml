# Cagnasso et al., Table II: the centralised grid, for 20 epochs.
base: challenges/centralized
tune_on: {rounds: 20}
sampler: grid
asha: false
space:
  client.lr: {choice: [1e-2, 1e-3]}
  client.weight_decay: {choice: [1e-4, 1e-5, 0]}
  client.momentum: {choice: [0.5, 0.7, 0.9]}
