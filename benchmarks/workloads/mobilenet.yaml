# torchvision's MobileNetV2 on CIFAR-10, 10 of 100 clients a round.
rounds: 5
partition: {kind: iid, clients: 100}
model: {name: "../mobilenet.py:mobilenet_v2"}
client: {lr: 0.001, batch_size: 32}
server: {cohort: 10}
evaluation: {every: 0, train_limit: 0, limit: 1000}
diagnostics: {every: 0}
checkpoint: {every: 0}
