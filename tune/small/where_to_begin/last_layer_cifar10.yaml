# where_to_begin/last_layer_cifar10 for two cores.
extends: where_to_begin/last_layer_cifar10
base: small/cifar10
axes:
  method:
    random start: {model.init: random}
    whole model: {model.init: public_data}
    last layer: {model.init: public_data, model.trainable: last_layer}
search: {trials: 12}
