# Cagnasso et al., Tables III, IV and VI: every method, partition and norm, with the paper's settings.
base: challenges/fedavg
axes:
  method:
    FedAvg: {}
    FedAvg, 5 epochs: {client.epochs: 5}
    FedAvg, centralised settings: {client.momentum: 0.9, client.weight_decay: 1e-5}
    FedGKT, CE: &fedgkt
      algorithm: &gkt {name: fedgkt, server_model: resnet49, server_epochs: 10, server_batch_size: 128, server_momentum: 0.5}
      client.batch_size: 128
    FedGKT, CE+KD:
      <<: *fedgkt
      algorithm: {<<: *gkt, server_kd_weight: 1, server_ce_weight: 0.5}
    FedDyn:
      algorithm: {name: feddyn, alpha: 0.01}
      client: {lr: 0.1, momentum: 0, weight_decay: 1e-3, clip: 10, epochs: 5, batch_size: 128}
    FedDyn, tuned on the CNN:
      algorithm: {name: feddyn, alpha: 0.1}
      client: {lr: 0.01, momentum: 0.9, weight_decay: 5e-3, clip: 10, epochs: 5, batch_size: 128}
  partition.kind: [iid, shards, unbalanced_shards]
  model.norm: [batch, group]
seeds: [0, 128, 479]
