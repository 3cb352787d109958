# A hand-written ViT of width 128, with four blocks and 64 patches, on CIFAR-10. 10 of 200 clients a round.
rounds: 4
partition: {kind: iid, clients: 200}
model: {name: "../vit.py:vit"}
client: {lr: 0.01, batch_size: 32}
server: {cohort: 10}
evaluation: {every: 0, train_limit: 0, limit: 1000}
diagnostics: {every: 0}
checkpoint: {every: 0}
