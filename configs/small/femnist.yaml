# where_to_begin/femnist for two cores: a tiny CNN, and 30 rounds of 5 writers.
# In place of ImageNet, the model pretrains on a tenth of the writers, who are then no clients. All sizes are a choice.
base: where_to_begin/femnist
rounds: 30
data: {public: 0.1}
model: {name: tiny_cnn, init: public_data}
# As with ImageNet weights, only the features carry over.
pretraining: {keep_head: false}
client: {batch_size: 64}
server: {cohort: 5}
evaluation: {every: 5, limit: 2000}
diagnostics: {every: 3}
checkpoint: {every: 0}
