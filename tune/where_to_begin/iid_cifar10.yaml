# Nguyen et al., Figure 3: FedAdam on CIFAR-10, IID against non-IID.
base: where_to_begin/cifar10
axes:
  partition:
    non-IID: {}
    IID: {partition.kind: iid}
  model.init: [random, pretrained]
seeds: [0, 1, 2]
# The paper tuned by Bayesian optimisation. The number of trials and the ranges are a choice.
search: {trials: 30}
