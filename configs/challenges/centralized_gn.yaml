# challenges/centralized with GroupNorm.
base: centralized.yaml
model: {norm: group}
