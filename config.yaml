# Every setting, with its default. The experiment (workflow/experiments/) overrides these, then your
# --configfile, then --config. docs/settings.md describes each setting.

experiment: demo # demo, laptop, midsize, base, existing, paper, or a custom name in a --configfile
extends: null # for a custom experiment: the built-in experiment to inherit from
results_dir: results

# Data
tasks: [mnli, fever, qqp] # built-in names, or paths of task files
challenges: {} # additional test sets: {task: [names]}, from data_dir or a built-in source
data_dir: null # <data_dir>/<task>/<split>.* replaces that split's download
gold_labels: {} # for a local file with ambiguous labels: {task/split: [the classes of 0, 1, ...]}
data_note: null # a sentence about your data, added to every caption
generated_rows: null # if set, generate this many training rows per task instead of using real data
train_rows: null # size of a stratified training subset: one number, or one per task; null for all rows
test_rows: null # size of a stratified sample of each in-distribution test split; challenge sets are not sampled

# Training
encoder: google-bert/bert-base-uncased # a Hub ID or a directory
methods: [baseline, reweighting, poe, conf_reg, clark_reweighting, focal] # docs/settings.md lists all
mnli_only: [clark_reweighting, focal] # Table 5's methods, which the paper runs only on MNLI
losses: {} # custom losses: {name: "module:function"}, or {name: {function: ..., params: ...}}
systems: {} # additional table rows: {name: {method: ..., params: ..., encoder: ..., ...}}
seeds: [1, 2, 3, 4, 5]
learning_rate: { default: 2e-5 } # one number, or one per task; the default for mnli is 5e-5
epochs: 3
batch_size: 32 # one number, or one per task
weight_decay: 0.1
warmup: 0.06 # the fraction of steps over which the learning rate rises
max_length: 512
training_revision: 0 # increment it to retrain everything, for example after editing the training code

# Bias model
features: as_released # as_written, extended, second_sentence, weak_learner or file; may be per task
entities: rule # the entity recognizer for FEVER's entity overlap: rule or spacy
weak_encoder: google/bert_uncased_L-2_H-128_A-2
weak_rows: 2000
weak_learning_rate: 3e-4
bias_dir: null # for features: file, <bias_dir>/<task>/<split>.*

# Inference
sharpness: as_released # the rule for the correction strength c in the tables: as_written, off or budget
budget: 0.5 # the in-distribution score, in points, that the budget rule may lose
shortcuts: null # the guarded query's flags: null for the task's defaults, auto, or names; may be per task
tolerance: null # the accuracy, in points, that it may lose on bias-aligned examples; null for the default
queries: {} # custom queries: {name: "module:Class"}, or {name: {class: ..., params: ...}}

# Existing models
hub_models: [] # Hub IDs or directories; scored on mnli, or on every task if mnli is not in tasks
logits_dir: null # each <logits_dir>/<model>/<seed>/<split>.* is an imported run; may be a list
labels: # the class order of models whose outputs have no names
  ishan/bert-base-uncased-mnli: [contradiction, entailment, neutral]

# Hardware and execution. Changing these retrains nothing.
precision: auto # fp32 or bf16; auto trains in bf16 if supported, and runs existing models in fp32
threads: 4 # CPU threads for each job that runs a model
jobs_per_gpu: 1
fast_path: true # false trains with the reference implementation in transformers
checkpoint_minutes: 10
keep_weights: true
allow_cpu: true # false stops a run that would train without a usable GPU
