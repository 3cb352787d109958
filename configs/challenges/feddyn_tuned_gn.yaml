# challenges/feddyn_tuned with GroupNorm.
base: feddyn_tuned.yaml
model: {norm: group}
