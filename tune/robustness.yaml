# Attacks against rules on MNIST. A fifth of 25 label-skewed clients are hostile, and all take part in each round.
base:
  rounds: 30
  data: {source: mnist, limit: 2500}
  partition: {kind: dirichlet, alpha: 0.3, clients: 25}
  model: tiny_cnn
  client: {batch_size: 20, lr: 0.1}
  server.cohort: 25
  evaluation: {every: 10, limit: 2000, train_limit: 0}
  diagnostics.every: 0
  checkpoint.every: 0
axes:
  method:
    mean: {}
    clipped mean: {aggregation.clip: 0.5}
    median: {aggregation: median}
    trimmed mean: {aggregation: trimmed_mean}
    Krum: {aggregation: {rule: krum, byzantine: 5}}
    multi-Krum: {aggregation: {rule: multi_krum, byzantine: 5}}
    Bulyan: {aggregation: {rule: bulyan, byzantine: 5}}
    geometric median: {aggregation: geometric_median}
    centred clipping: {aggregation: {rule: centered_clipping, radius: 0.3}}
    buckets, median: {aggregation: {rule: median, bucketing: 2}}
    NNM, Krum: {aggregation: {rule: krum, byzantine: 5, nnm: true}}
  attack:
    none: {}
    label flip: {adversary: label_flip}
    sign flip: {adversary: {kind: sign_flip, scale: 5}}
    ALIE: {adversary: {kind: alie, side: above}} # the side that does more harm here
    IPM: {adversary: ipm}
    min-max: {adversary: min_max}
    backdoor: {adversary: {kind: backdoor, boost: 5}}
seeds: 2
