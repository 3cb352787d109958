# Nguyen et al., Figures 1, 2, 4 and 6: the twelve methods on FEMNIST, with diagnostics.
extends: methods_cifar10.yaml
base: where_to_begin/femnist
