# challenges/inversion for two cores: two images, each from one gradient of the trained ResNet-11.
extends: challenges/inversion
base:
  - small/fedavg
  # The length and the weight of total variation are a choice.
  - {rounds: 60, attack: {iterations: 1000, lr: 0.1, tv: 1e-2}}
axes:
  attack.images: [2]
# The paper's rates were for ResNet-50, so each cell picks one of three, on a third of the rounds.
tune_on: {rounds: 20}
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [0.01, 0.03, 0.1]}
