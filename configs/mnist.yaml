# FedAvg with the 2NN on MNIST, 100 IID clients, as in McMahan et al. 2017.
rounds: 87
data: {source: mnist}
partition: {kind: iid, clients: 100}
model: {name: mlp}
client: {lr: 0.1, batch_size: 10}
server: {cohort: 10}
evaluation: {every: 1}
