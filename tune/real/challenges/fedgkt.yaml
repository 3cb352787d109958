# FedGKT with He et al.'s ResNet-55 on the server: 60 uploads, in rounds of ten or one by one as they come.
# The clients have a fifth of the paper's images, and still take its four steps.
# The devices and the server's settings are a choice.
base:
  - challenges/fedgkt_ce
  - data.limit: 10000
    client.batch_size: 25
    algorithm: {server_model: resnet55, server_epochs: 1, server_batch_size: 25, server_momentum: 0.9}
    devices: {seconds_per_example: {median: 0.02, sigma: 0.7}, up: 1e7}
    evaluation: {every: 0, limit: 1000}
axes:
  method:
    synchronous: {rounds: 6}
    asynchronous: {rounds: 60, asynchrony: {kind: fedbuff, concurrency: 10}}
seeds: [0, 128, 479]
