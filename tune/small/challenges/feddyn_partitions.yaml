# challenges/feddyn_partitions for two cores, on the tiny CNN with the paper's 100 clients.
extends: challenges/feddyn_partitions
base:
  - small/feddyn
  - {model: tiny_cnn, data.limit: 5000, partition.clients: 100, server.cohort: 10}
# The paper's rates were for ResNet-50, so each cell picks one of three, on a third of the rounds.
tune_on: {rounds: 8}
search:
  sampler: grid
  asha: false
  space:
    client.lr: {choice: [0.01, 0.03, 0.1]}
