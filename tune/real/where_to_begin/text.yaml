# Nguyen et al., Figure 1: FedAdam on DistilGPT2 from each start, for the 12 rounds that fit two cores.
# Set data.source to sentences with a client_id column.
base:
  rounds: 12
  data: {source: stackexchange, client: client_id, holdout: clients, max_tokens: 64, max_sentences: 32}
  model: {name: distilgpt2}
  client: {lr: 1e-3, batch_size: 16}
  server: {optimizer: adam, cohort: 10}
  evaluation: {every: 4, limit: 400, train_limit: 0, batch_size: 50}
  diagnostics: {every: 0}
  checkpoint: {every: 4, keep: 1}
axes:
  model.init: [random, pretrained]
seeds: [0, 1, 2]
tune_on: {rounds: 3, evaluation.limit: 150}
search:
  sampler: grid
  asha: false
  # Adam undoes the scale of the clients' one or two steps, so only its own rate is tuned.
  space:
    server.lr: {choice: [3e-5, 2e-4, 1e-3]}
