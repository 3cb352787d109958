# where_to_begin/stackoverflow for two cores: a one-layer GPT-2 that predicts characters, for 30 rounds.
# In place of DistilGPT2's weights, it pretrains on a tenth of the authors, who are then no clients.
# Set data.source to sentences with a client_id column. All sizes are a choice.
rounds: 30
data: {source: stackexchange, client: client_id, holdout: clients, public: 0.1, max_tokens: 33, max_sentences: 48}
model: {name: ./tiny_gpt2, init: public_data}
pretraining: {lr: 0.1, batch_size: 16}
client: {batch_size: 16}
server: {optimizer: adam, cohort: 5}
evaluation: {every: 5, limit: 400, train_limit: 0, batch_size: 100}
diagnostics: {every: 3}
checkpoint: {every: 0}
