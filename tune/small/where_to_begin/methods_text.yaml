# where_to_begin/methods_text for two cores.
extends: where_to_begin/methods_text
base: small/text
axes:
  method:
    SGD + SGD: {client.optimizer: sgd, server.optimizer: sgd}
    SGD + Adam: {client.optimizer: sgd, server.optimizer: adam}
    Proximal + Adam: {client.optimizer: proximal, server.optimizer: adam}
    GD + Adam: {client.optimizer: gd, server.optimizer: adam}
  model.init: [random, public_data]
search: {trials: 12}
