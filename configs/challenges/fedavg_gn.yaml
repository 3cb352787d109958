# challenges/fedavg with GroupNorm.
base: fedavg.yaml
model: {norm: group}
