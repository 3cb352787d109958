# Accuracy against bytes and simulated time, for four shapes of federation, on FEMNIST with skewed labels.
base:
  rounds: 30
  data: {source: femnist, label: character, client: writer_id, max_clients: 40}
  partition: {kind: dirichlet, alpha: 0.3, clients: 16, seed: 0}
  model: tiny_cnn
  client: {batch_size: 24, lr: 0.1}
  server.cohort: 1.0
  devices: {seconds_per_example: {median: 0.002, sigma: 0.5}, up: 2e5, down: 1e6}
  evaluation: {every: 2, train_limit: 0}
  diagnostics.every: 0
  checkpoint.every: 0
axes:
  method:
    flat: {}
    # In half as many rounds, so that every shape's clients take the same steps.
    hierarchy: {hierarchy: {edges: 4, rounds: 2, edge_up: 2e6, edge_down: 2e6}, rounds: 15, evaluation.every: 1}
    gossip, ring: {algorithm: gossip}
    gossip, exponential: {algorithm: {name: gossip, topology: exponential}}
    split, parallel: {algorithm: {name: split, cut: 3}}
    split, relay: {algorithm: {name: split, cut: 3, mode: relay, shuffle: true}}
seeds: 3
# Only the flat and the hierarchical server have a learning rate, so it stays 1.
search: {trials: 8, space: {client.lr: {log: [0.01, 0.6]}}}
