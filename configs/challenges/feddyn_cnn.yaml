# Cagnasso et al.: FedDyn on the CNN of Acar et al., with the settings tuned on it.
base: feddyn_tuned.yaml
model: {name: feddyn_cnn}
