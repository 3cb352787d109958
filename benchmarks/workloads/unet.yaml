# The built-in U-Net on 32×32 images, with cross-entropy plus Dice. 10 of 100 clients a round.
task: segmentation
rounds: 4
partition: {kind: iid, clients: 100}
model: {name: unet}
client: {lr: 0.05, batch_size: 16}
server: {cohort: 10}
evaluation: {every: 0, train_limit: 0, limit: 1000}
diagnostics: {every: 0}
checkpoint: {every: 0}
