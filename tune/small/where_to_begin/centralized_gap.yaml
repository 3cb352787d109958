# where_to_begin/centralized_gap for two cores.
extends: where_to_begin/centralized_gap
base: small/cifar10
axes:
  method:
    FedAdam: {}
    # A tenth of the clients trains each round, so 3 epochs see as many examples.
    centralised: {algorithm.name: centralized, rounds: 3}
  model.init: [random, public_data]
search: {trials: 12}
