# Cagnasso et al.: the random search that came before their centralised grid.
# The paper names the distributions. The ranges and the number of trials are a choice.
base: challenges/centralized
tune_on: {rounds: 20}
sampler: random
asha: false
trials: 20
space:
  client.lr: {log: [1e-4, 1e-1]}
  client.weight_decay: {log: [1e-6, 1e-2]}
  client.momentum: {uniform: [0, 0.95]}
