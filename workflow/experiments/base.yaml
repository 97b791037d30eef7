# Table 1's FEVER and QQP columns with the paper's encoder, on as few rows as a CPU can train.
tasks: [fever, qqp]
methods: [baseline, reweighting, poe, conf_reg]
# FEVER needs more steps: in 157 of them, a model may not learn to say refutes at all.
train_rows: { default: 5000, fever: 8000 }
batch_size: { fever: 16 }
test_rows: 3000
epochs: 1
learning_rate: 5e-5
seeds: [1, 2, 3]
threads: 1
