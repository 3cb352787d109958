# challenges/feddyn with GroupNorm.
base: feddyn.yaml
model: {norm: group}
