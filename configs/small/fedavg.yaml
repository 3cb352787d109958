# challenges/fedavg for two cores: ResNet-11 on 16×16 images, and 24 rounds of 4 from 40 clients of 100 images.
# All sizes are a choice.
base: challenges/fedavg
rounds: 24
data: {limit: 4000, resize: 16, augment: false}
partition: {clients: 40}
model: {name: resnet11}
client: {batch_size: 50}
server: {cohort: 4}
evaluation: {every: 8, limit: 1000, train_limit: 0}
diagnostics: {every: 0}
checkpoint: {every: 0}
