# Cagnasso et al.: centralised SGD against Adam, at three batch sizes, with both norms.
base: challenges/centralized
axes:
  method:
    SGD: {}
    # The paper does not give Adam's rate; this one is a choice.
    Adam: {client.optimizer: adam, client.lr: 1e-3}
  client.batch_size: [32, 64, 128]
  model.norm: [batch, group]
seeds: [0, 128, 479]
