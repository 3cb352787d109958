# Cagnasso et al.: centralised ResNet-50 on CIFAR-10, the best of their grid.
rounds: 50
data: {source: cifar10, augment: true}
model: {name: resnet50_cifar, norm: batch}
algorithm: {name: centralized}
client: {lr: 0.01, momentum: 0.9, weight_decay: 1e-5, batch_size: 128, lr_milestones: [20, 30, 40], lr_gamma: 0.33}
diagnostics: {every: 0}
