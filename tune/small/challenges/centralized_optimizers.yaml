# challenges/centralized_optimizers for two cores.
extends: challenges/centralized_optimizers
base: small/centralized
# The paper's rates were for ResNet-50, so each cell picks one of three, on a third of the rounds.
tune_on: {rounds: 2}
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [0.003, 0.01, 0.03]}
