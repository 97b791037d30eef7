# Real effects without a GPU: BERT-tiny on 20,000 rows a task, scored on the whole test sets.
train_rows: 20000
encoder: google/bert_uncased_L-2_H-128_A-2
learning_rate: 3e-4
seeds: [1, 2, 3]
hub_models: [cross-encoder/nli-MiniLM2-L6-H768]
threads: 1
