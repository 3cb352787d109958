# Nguyen et al.: the gap between FedAdam and centralised training on CIFAR-10.
base: where_to_begin/cifar10
axes:
  method:
    FedAdam: {}
    # A tenth of the clients trains each round, so 100 epochs see as many examples.
    centralised: {algorithm.name: centralized, rounds: 100}
  model.init: [random, pretrained]
seeds: [0, 1, 2]
# The paper tuned by Bayesian optimisation. The number of trials and the ranges are a choice.
search: {trials: 30}
