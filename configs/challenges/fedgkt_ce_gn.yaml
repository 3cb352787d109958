# challenges/fedgkt_ce with GroupNorm.
base: fedgkt_ce.yaml
model: {norm: group}
