# where_to_begin/iid_text for two cores.
extends: where_to_begin/iid_text
base: small/text
axes:
  model.init: [random, public_data]
search: {trials: 12}
