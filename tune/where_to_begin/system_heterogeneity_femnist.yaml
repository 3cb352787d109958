# Nguyen et al., Figures 5 and 7: on FEMNIST, 30% of the cohort trains 1 to 5 epochs.
extends: system_heterogeneity_cifar10.yaml
base: where_to_begin/femnist
