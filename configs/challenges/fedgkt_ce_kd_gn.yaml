# challenges/fedgkt_ce_kd with GroupNorm.
base: fedgkt_ce_kd.yaml
model: {norm: group}
