# Cagnasso et al.: the centralised random search, and its winner on three seeds.
extends: centralized_winner.yaml
base: challenges/centralized
axes:
  method: {centralised: {}}
tune_on: {rounds: 20}
# The paper names the distributions. The ranges and the number of trials are a choice.
search:
  sampler: random
  asha: false
  trials: 20
  space:
    client.lr: {log: [1e-4, 1e-1]}
    client.weight_decay: {log: [1e-6, 1e-2]}
    client.momentum: {uniform: [0, 0.95]}
