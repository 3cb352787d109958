# Cagnasso et al.: FedAvg with ResNet-50 on CIFAR-10, one local epoch.
# The other cells of a row: model.norm=group, and partition.kind=shards or unbalanced_shards.
rounds: 50
data: {source: cifar10, augment: true}
partition: {kind: iid, clients: 100}
model: {name: resnet50_cifar, norm: batch}
client: {lr: 0.01, momentum: 0.5, epochs: 1, batch_size: 10}
server: {cohort: 10}
evaluation: {every: 1}
