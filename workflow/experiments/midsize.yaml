# Table 1's MNLI columns on a CPU, with an encoder that is above chance on HANS.
tasks: [mnli]
methods: [baseline, reweighting, poe, conf_reg]
encoder: cross-encoder/nli-MiniLM2-L6-H768 # it has seen SNLI and all of MNLI, as each caption says
train_rows: 5000
epochs: 1
learning_rate: 3e-5
seeds: [1, 2, 3]
threads: 1
