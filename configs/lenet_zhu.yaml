# An untrained LeNet-Zhu on CIFAR-10, for `raysim attack`: the case that Geiping et al. measured.
rounds: 0
data: {source: cifar10}
model: {name: lenet_zhu}
