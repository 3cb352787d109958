# Accuracy and reconstruction PSNR against the noise that each client adds, with LeNet-Zhu on CIFAR-10.
base:
  rounds: 60
  data: {source: cifar10}
  partition: {clients: 500}
  model: {name: lenet_zhu}
  client: {lr: 0.05, batch_size: 20}
  server: {optimizer: adam, lr: 0.02, cohort: 10}
  evaluation: {every: 0, limit: 2000}
  diagnostics: {every: 0}
  privacy: {clip: 1, noise_multiplier: 0, noise_at: client, seed: 0}
  checkpoint: {every: 0}
  # The untrained model, on which the attack is known to work.
  attack: {round: 0, images: 4, iterations: 800, lr: 0.1, tv: 0.03}
axes:
  privacy.noise_multiplier: [0, 0.001, 0.003, 0.01, 0.03, 0.3]
seeds: 3
