# where_to_begin/iid_femnist for two cores.
extends: where_to_begin/iid_femnist
base: small/femnist
axes:
  model.init: [random, public_data]
search: {trials: 12}
