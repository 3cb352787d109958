# Cagnasso et al.: FedDyn with ResNet-50 and the settings that they tuned on the CNN.
base: feddyn.yaml
algorithm: {alpha: 0.1}
client: {lr: 0.01, momentum: 0.9, weight_decay: 5e-3}
