# FedAvg on scikit-learn's digits: 20 clients, no download, under a minute.
rounds: 50
data: {source: digits}
partition: {kind: iid, clients: 20}
model: {name: mlp}
client: {lr: 0.1, batch_size: 10}
server: {cohort: 5}
evaluation: {every: 5}
diagnostics: {every: 5}
