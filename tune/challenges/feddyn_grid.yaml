# Cagnasso et al., Table V: FedDyn's grid on the CNN; best.yaml carries it to ResNet-50.
base: challenges/feddyn
tune_on: {model.name: feddyn_cnn}
sampler: grid
asha: false
space:
  algorithm.alpha: {choice: [0.1, 1e-2, 1e-3]}
  client.lr: {choice: [0.1, 1e-2]}
  client.weight_decay: {choice: [5e-3, 1e-3, 5e-4]}
  client.momentum: {choice: [0, 0.5, 0.9]}
