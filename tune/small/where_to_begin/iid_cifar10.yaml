# where_to_begin/iid_cifar10 for two cores.
extends: where_to_begin/iid_cifar10
base: small/cifar10
axes:
  model.init: [random, public_data]
search: {trials: 12}
