# where_to_begin/cifar10 for two cores: a tiny CNN, 30 rounds, and 100 clients of about 150 images.
# In place of ImageNet, the model pretrains on 5,000 training images that no client holds. All sizes are a choice.
base: where_to_begin/cifar10
rounds: 30
data: {public: 0.1, limit: 15000}
model: {name: tiny_cnn, init: public_data}
# As with ImageNet weights, only the features carry over.
pretraining: {keep_head: false}
client: {batch_size: 50}
evaluation: {every: 5, limit: 2000}
diagnostics: {every: 3}
checkpoint: {every: 0}
