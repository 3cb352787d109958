# Nguyen et al., Figure 8: FedAdam on CIFAR-10, on the whole model and on its last layer.
base: where_to_begin/cifar10
axes:
  method:
    random start: {model.init: random}
    whole model: {model.init: pretrained}
    last layer: {model.init: pretrained, model.trainable: last_layer}
seeds: [0, 1, 2]
# The paper tuned by Bayesian optimisation. The number of trials and the ranges are a choice.
search: {trials: 30}
