# Cagnasso et al.: centralised ResNet-50 with the optimizer of their FedAvg.
base: centralized.yaml
client: {momentum: 0.5, weight_decay: 0}
