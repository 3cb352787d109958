# challenges/centralized_low_momentum with GroupNorm.
base: centralized_low_momentum.yaml
model: {norm: group}
