# Accuracy and reconstruction PSNR against the noise that each client adds, with LeNet-Zhu on CIFAR-10.
base:
  rounds: 100
  data: {source: cifar10}
  partition: {clients: 500}
  model: {name: lenet_zhu}
  client: {lr: 0.05, batch_size: 20}
  server: {optimizer: adam, lr: 0.02, cohort: 10}
  evaluation: {every: 20, limit: 2000}
  diagnostics: {every: 0}
  privacy: {clip: 1, noise_multiplier: 0, noise_at: client}
  # The first round's gradient leaks the most, so that is the one to defend.
  checkpoint: {every: 0}
  attack: {round: 0, images: 4, iterations: 800}
axes:
  privacy.noise_multiplier: [0, 0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 1]
seeds: 3
