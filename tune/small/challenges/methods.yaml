# challenges/methods for two cores. Its two cells with carried settings are studies of their own.
extends: challenges/methods
base: small/fedavg
axes:
  method:
    FedAvg: {}
    FedAvg, 5 epochs: {client.epochs: 5}
    FedGKT, CE:
      algorithm: &gkt {name: fedgkt, server_model: resnet11, server_epochs: 2, server_batch_size: 50, server_lr: 0.05, server_momentum: 0.5}
    FedGKT, CE+KD:
      algorithm: {<<: *gkt, server_kd_weight: 1, server_ce_weight: 0.5}
    FedDyn:
      algorithm: {name: feddyn, alpha: 0.01}
      client: {momentum: 0, weight_decay: 1e-3, clip: 10, epochs: 5}
# The paper's rates were for ResNet-50, so each cell picks one of three, on a third of the rounds.
tune_on: {rounds: 8}
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [0.01, 0.03, 0.1]}
