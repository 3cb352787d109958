# Cagnasso et al., Figures 4 and 13: four images from the updates of a ResNet-50 that FedAvg has trained.
base: challenges/inversion
axes:
  attack.images: [4]
seeds: [0, 128, 479]
