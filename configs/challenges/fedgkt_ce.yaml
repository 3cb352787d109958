# Cagnasso et al.: FedGKT with ResNet-8 and ResNet-49, server loss CE.
# The rates are those of the paper's text; its code has 1e-3, momentum 0.9 and weight decay 5e-4.
rounds: 50
data: {source: cifar10, augment: true}
partition: {kind: iid, clients: 100}
model: {norm: batch}
algorithm:
  name: fedgkt
  server_model: resnet49
  temperature: 3
  client_kd_weight: 0.5
  server_epochs: 10
  server_batch_size: 128
  server_lr: 0.01
  server_momentum: 0.5
client: {lr: 0.01, momentum: 0.5, epochs: 1, batch_size: 128}
server: {cohort: 10}
evaluation: {every: 1, train_limit: 0}
