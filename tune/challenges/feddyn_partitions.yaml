# Cagnasso et al., Table I and Figure 14: FedDyn on the CNN, on their shards and on Dirichlet 0.3.
base: challenges/feddyn_cnn
axes:
  partition:
    iid: {}
    Dirichlet 0.3: {partition: {kind: dirichlet, alpha: 0.3}}
    shards: {partition.kind: shards}
    unbalanced_shards: {partition.kind: unbalanced_shards}
seeds: [0, 128, 479]
