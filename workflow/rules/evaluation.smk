rule score:
    """Fit each query for one run, and score it on every split."""
    input:
        datasets=lambda wildcards: [
            paths.get_dataset_path(wildcards.task, split)
            for split in plan.get_run(wildcards).splits
        ],
        logits=lambda wildcards: [
            paths.get_logits_path(plan.get_run(wildcards), split)
            for split in plan.get_run(wildcards).splits
        ],
        bias_logits=lambda wildcards: paths.get_scoring_bias_paths(plan.get_run(wildcards)),
        extended_bias_logits=lambda wildcards: paths.get_scoring_bias_paths(
            plan.get_run(wildcards), "extended"
        ),
        groups=ancient(lambda wildcards: paths.get_groups_paths(wildcards.task)),
    output:
        OUTPUT_DIR / "work/scores/{task}/{system}/{model}-seed{seed}-{key}.json",
    log:
        OUTPUT_DIR / "logs/score/{task}/{system}/{model}-seed{seed}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        task_source=plan.get_task_source,
        splits=lambda wildcards: list(plan.get_run(wildcards).splits),
        options=step_arguments.build_score_args,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step score --task-source {params.task_source:q} --system-name {wildcards.system}"
        " --seed {wildcards.seed} {params.options:q} --splits {params.splits}"
        " --dataset-paths {input.datasets:q} --logits-paths {input.logits:q}"
        " --bias-paths {input.bias_logits:q} --extended-bias-paths {input.extended_bias_logits:q}"
        " --groups-path {input.groups:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule audit:
    """Find the shortcuts that each run of a task relies on, on the in-distribution test split."""
    input:
        dataset=lambda wildcards: paths.get_dataset_path(
            wildcards.task, plan.tasks[wildcards.task].test
        ),
        logits=lambda wildcards: [
            paths.get_logits_path(run, plan.tasks[wildcards.task].test)
            for run in plan.audited_runs[wildcards.task]
        ],
    output:
        OUTPUT_DIR / "work/audits/{task}-{key}.csv",
    log:
        OUTPUT_DIR / "logs/audit/{task}-{key}.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        task_source=plan.get_task_source,
        runs=step_arguments.format_audit_runs,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step audit --task-source {params.task_source:q} --dataset-path {input.dataset:q}"
        " --runs {params.runs:q} --logits-paths {input.logits:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output:q}"


rule collect:
    """Merge all runs' scores into the score files, and write their provenance."""
    input:
        scores=[paths.get_scores_path(key) for key in plan.runs],
        audits=[paths.get_audit_path(task) for task in plan.audited_runs],
        artifacts=[paths.get_artifacts_path(task) for task in plan.tasks],
        training_records=paths.list_record_paths(),
        datasets=paths.list_dataset_paths(),
        model_records=paths.list_model_paths(),
        bias_models=[paths.get_bias_model_path(*model) for model in plan.bias_models.values()],
        stamp_targets=rerun_triggers.add_stamp_targets,
    output:
        scores=OUTPUT_DIR / "scores.csv",
        curves=OUTPUT_DIR / "curves.csv",
        folds=OUTPUT_DIR / "folds.csv",
        shortcuts=OUTPUT_DIR / "shortcuts.csv",
        artifacts=OUTPUT_DIR / "artifacts.json",
        provenance=OUTPUT_DIR / "provenance.json",
        examples=OUTPUT_DIR / "work/examples.json",
        logits=OUTPUT_DIR / "work/logits.json",
        stamp=rerun_triggers.stamp_paths["collect"],
    log:
        OUTPUT_DIR / "logs/collect.log",
    localrule: True
    conda:
        CONDA_ENV
    params:
        task_sources=[settings.get_task_source(task) for task in plan.tasks],
        model_names=lambda wildcards: [get_public_name(name) for name in plan.models.values()],
        bias_model_names=list(plan.bias_models),
        settings=lambda wildcards: session.serialize_settings(),
        notes=session.notes,
        directory=lambda wildcards, output: Path(output.scores).parent,
        checksums=CHECKSUMS_PATH,
    shell:
        "cfdebias step collect --scores-paths {input.scores:q} --audit-paths {input.audits:q}"
        " --artifacts-paths {input.artifacts:q} --training-records {input.training_records:q}"
        " --task-sources {params.task_sources:q} --dataset-paths {input.datasets:q}"
        " --model-names {params.model_names:q} --model-records {input.model_records:q}"
        " --bias-model-names {params.bias_model_names} --bias-model-paths {input.bias_models:q}"
        " --settings {params.settings:q} --notes {params.notes:q} --directory {params.directory:q}"
        " --checksums {params.checksums:q} --log {log:q} -o {output.stamp:q}"


rule significance:
    """Compute the ASO test and the mean difference over seeds for each method."""
    input:
        scores=rules.collect.output.scores,
        provenance=rules.collect.output.provenance,
    output:
        tests=OUTPUT_DIR / "significance.csv",
        stamp=rerun_triggers.stamp_paths["significance"],
    log:
        OUTPUT_DIR / "logs/significance.log",
    localrule: True
    conda:
        CONDA_ENV
    shell:
        "cfdebias step significance --scores-path {input.scores:q}"
        " --provenance-path {input.provenance:q} --stamp-path {output.stamp:q} --log {log:q}"
        " -o {output.tests:q}"
