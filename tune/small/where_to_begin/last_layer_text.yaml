# where_to_begin/last_layer_text for two cores.
extends: where_to_begin/last_layer_text
base: small/text
axes:
  method:
    random start: {model.init: random}
    whole model: {model.init: public_data}
    last layer: {model.init: public_data, model.trainable: last_layer}
search: {trials: 12}
