# Cagnasso et al.: FedAvg with five local epochs.
base: fedavg.yaml
client: {epochs: 5}
