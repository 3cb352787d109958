# Client and server rates for FedAvg on digits, where each client sees few classes.
base:
  - quickstart
  - {rounds: 40, partition: {kind: dirichlet, alpha: 0.3}}
trials: 24
