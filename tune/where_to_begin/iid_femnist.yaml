# Nguyen et al., Figure 3: FedAdam on FEMNIST, IID against non-IID.
extends: iid_cifar10.yaml
base: where_to_begin/femnist
