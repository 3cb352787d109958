# Cagnasso et al.: a BatchNorm ResNet-50 after FedAvg, for `raysim attack` to invert a 5-step update.
base: challenges/fedavg
rounds: 100
evaluation: {every: 10}
# One test image. The paper's text says 3,000 iterations, and its notebook 8,000.
attack: {images: 1, steps: 5, local_lr: 1e-4, iterations: 8000, lr: 0.1, tv: 1e-6}
