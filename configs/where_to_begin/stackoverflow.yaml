# Nguyen et al. 2022: DistilGPT2 on Stack Overflow by author, FedAdam.
# The rates are those of the paper's example config, which are not its tuned ones.
rounds: 1082
data: {source: stackoverflow, max_tokens: 64, max_sentences: 200}
model: {name: distilgpt2, init: pretrained}
client: {lr: 1e-5, momentum: 0.9, batch_size: 16}
server: {optimizer: adam, cohort: 10}
# A snapshot of this model takes 328 MB.
diagnostics: {every: 50}
