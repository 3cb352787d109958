# Speed workload: pretrained DistilGPT2, 10 authors a round. Set data.source to text with a client_id column.
rounds: 3
data: {source: stackexchange, client: client_id, max_tokens: 64, max_sentences: 64}
model: {name: distilgpt2, init: pretrained}
client: {lr: 0.001, batch_size: 16}
server: {cohort: 10}
evaluation: {every: 0, train_limit: 0, limit: 64}
diagnostics: {every: 0}
checkpoint: {every: 0}
